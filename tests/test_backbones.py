"""One contract for every network that `--network` names, through the bundle and the command."""

import json
from pathlib import Path

import monai.bundle
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sgunet_plugin
from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import phantom_grid, write_phantom_dataset
from sgunet_plugin.imaging.io import read_mask, read_volume
from sgunet_plugin.inference.model import Model
from sgunet_plugin.nn.backbones import BACKBONES, Backbone
from sgunet_plugin.nn.convert import count_parameters
from sgunet_plugin.nn.convolutions import AsymmetricConv, SeparableConv, VanillaConv
from sgunet_plugin.nn.slices import to_slices, to_volumes
from sgunet_plugin.nn.vnet import _PlanarConv
from sgunet_plugin.nn.volume_network import VolumeNetwork
from sgunet_plugin.training.checkpoints import load_safely
from sgunet_plugin.training.network_files import read_trained

TRAIN = str(Path(__file__).parents[1] / "bundle" / "configs" / "train.json")
BRIEF = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 2, "fold": "all"}
NARROW = {"network_def#width": 8, "patch_size": [32, 32, 32]}
FULL = pytest.mark.full

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantoms")
    write_phantom_dataset(folder, 2, 1, phantom_grid((11, 37, 45), (14, 6.5, 7)))
    return folder


def train(dataset, output, **settings):
    monai.bundle.run(config_file=TRAIN, dataset_dir=str(dataset), output_dir=str(output), **BRIEF | settings)
    return load_safely(output / "checkpoint.pt")


def check_contract(dataset, folder, **settings):
    """It trains; its checkpoint and model file rebuild it; and the command runs it on a scan of odd size."""
    checkpoint = train(dataset, folder, **settings)
    assert bool(checkpoint["shape_guidance"]) == settings.get("saae", True)
    model, tile = Model(folder), torch.rand(1, 1, *Model(folder).spec.tiling.size[:1], 32, 32)
    for source in ("checkpoint.pt", "model.onnx"):
        trained = read_trained(folder / source)
        network = VolumeNetwork(trained.build(), trained.spatial_dims).eval()
        logits = network(tile)
        np.testing.assert_allclose(logits.detach(), model.logits(tile.numpy()), atol=1e-3, rtol=1e-3)
    logits.square().sum().backward()
    assert [name for name, p in network.named_parameters() if p.requires_grad and p.grad is None] == []
    scan = next((dataset / "imagesTs").iterdir())
    sgunet_plugin.segment(scan, folder / "model.onnx", folder / "mask.nii.gz")
    assert read_mask(folder / "mask.nii.gz").grid.matches(read_volume(scan).grid)
    return trained


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize(
    "ideas",
    [
        {},
        pytest.param({"convolution": "vanilla", "saae": False}, marks=FULL),
        pytest.param({"convolution": "vanilla", "spatial_dims": 3}, marks=FULL),
        pytest.param({"saae": False, "spatial_dims": 3}, marks=FULL),
    ],
    ids=["both", "neither", "saae-3d", "ultralight-3d"],
)
def test_every_backbone_keeps_the_contract(dataset, tmp_path, name, ideas):
    trained = check_contract(dataset, tmp_path, network=name, **NARROW, **ideas)
    assert trained.definition["name"] == name
    assert trained.spatial_dims == ideas.get("spatial_dims", 3 if name == "vnet" else 2)
    assert trained.spec.tiling.size[1:] == (32, 32)


@pytest.mark.parametrize(
    ("convolution", "shape_loss"), [("vanilla", "gan"), ("asymmetric", "autoencoder"), ("separable", "saae")]
)
def test_the_ablations_convolutions_and_shape_losses_keep_it_too(dataset, tmp_path, convolution, shape_loss):
    small = {"network_def#widths": [8] * 5, "network_def#depths": [1] * 5}
    check_contract(dataset, tmp_path, convolution=convolution, shape_loss=shape_loss, **small)
    terms = load_safely(tmp_path / "checkpoint.pt")["history"][0]["losses"]
    assert ("discriminator" if shape_loss == "gan" else "reconstruction") in terms


@pytest.mark.parametrize("name", BACKBONES)
def test_ultralight_convolutions_shrink_every_backbone(name):
    strides = [[1] * (3 if name == "vnet" else 2)]
    with torch.device("meta"):
        light, plain = (count_parameters(Backbone(1, 2, strides, name, kind)) for kind in ("ultralight", "vanilla"))
    assert light < plain / 2


def test_a_vnet_is_fine_tuned_on_other_labels_as_from_lits_to_ircadb(dataset, tmp_path):
    first = train(dataset, tmp_path / "first", preset="vnet", **NARROW)["trained"]
    settings = {"preset": "vnet", "patch_size": NARROW["patch_size"], "labels": "spleen", "learning_rate": 1e-9}
    second = train(dataset, tmp_path / "second", pretrained=str(tmp_path / "first" / "model.onnx"), **settings)
    old, new = first["weights"], second["trained"]["weights"]
    torch.testing.assert_close(new["body.stem.0.weight"], old["body.stem.0.weight"])
    torch.testing.assert_close(new["body.head.weight"], old["body.head.weight"][[0, 4]])
    main(["export", str(tmp_path / "second" / "checkpoint.pt"), "-o", str(tmp_path / "again.onnx")])
    assert Model(tmp_path / "again.onnx").spec.names == {1: "spleen"}
    assert json.loads(second["settings"])["preset"] == "vnet"


def test_the_slice_convolutions_are_the_3d_ones_that_they_stand_for():
    x = torch.randn(2, 4, 5, 6, 7)

    def run(conv):
        return to_volumes(conv.on_slices(to_slices(x), 2), 2)

    vanilla, separable, asymmetric = (kind(4, 3, 3) for kind in (VanillaConv, SeparableConv, AsymmetricConv))
    kernel = vanilla.dense.weight.view(3, 3, 4, 3, 3).transpose(1, 2)
    torch.testing.assert_close(run(vanilla), F.conv3d(x, kernel, padding=1))
    kernel = separable.depthwise.weight.view(3, 4, 1, 3, 3).movedim(0, 2)
    expected = F.conv3d(F.conv3d(x, kernel, padding=1, groups=4), separable.pointwise.weight[:, :, None])
    torch.testing.assert_close(run(separable), expected)
    expected = x
    for kernel in (asymmetric.columns.weight[:, :, None], asymmetric.rows.weight[:, :, None]):
        expected = F.conv3d(expected, kernel, padding="same")
    torch.testing.assert_close(run(asymmetric), F.conv3d(expected, asymmetric.depth.weight[..., None], padding="same"))


def test_the_vnets_convolution_is_3x3x1_then_3x1x3_then_pointwise():
    conv, x = _PlanarConv(4, 0.25), torch.randn(2, 4, 5, 6, 7)
    expected = F.conv3d(x, conv.axial.weight[:, :, None], padding="same", groups=4)
    expected = F.conv3d(expected, conv.coronal.weight[:, :, :, None], padding="same", groups=4)
    torch.testing.assert_close(conv(x), F.conv3d(expected, conv.pointwise.weight[:, :, None]))
