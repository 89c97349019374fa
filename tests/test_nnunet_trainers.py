"""The trainers, driven through nnU-Net's own hooks on phantoms."""

import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from nnunet_setups import (
    IGNORE,
    ORGANS,
    REGIONS,
    new_trainer,
    prepare,
    started,
    train_epoch,
    trained,
    use_folder,
    with_ignore,
)
from nnunetv2.run.load_pretrained_weights import load_pretrained_weights
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from nnunet_trainers import SGUNetTrainer, SGUNetTrainerFast, SGUNetTrainerPaper
from nnunet_trainers.export import export_nnunet
from sgunet_plugin.errors import InputError
from sgunet_plugin.nn.convert import count_parameters

# nnU-Net's pseudo Dice divides zero by zero for an organ that a batch lacks.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in scalar divide")
TRAINERS = [SGUNetTrainer, SGUNetTrainerFast, SGUNetTrainerPaper]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    use_folder(tmp_path, monkeypatch)


def weights(module):
    return parameters_to_vector(module.parameters()).detach()


def as_list(value):
    return value if isinstance(value, list) else [value]


def loss_and_gradient(trainer, target):
    """For fixed random logits, with the shape loss at full weight."""
    trainer.step_in_epoch = trainer.num_iterations_per_epoch - 1
    torch.manual_seed(1)
    heads = trainer.label_manager.num_segmentation_heads
    logits = [torch.randn(len(t), heads, *t.shape[2:], requires_grad=True) for t in as_list(target)]
    loss = trainer.loss(logits if isinstance(target, list) else logits[0], target)
    loss.backward()
    return loss.item(), logits[0].grad


@pytest.mark.parametrize("kind", TRAINERS)
def test_an_organ_that_a_case_is_not_labelled_for_is_not_taught_as_background(kind):
    prepare("2d", labels=ORGANS | {"not_labelled": {f"case_{n}": ["Spleen"] for n in (0, 1)}})
    trainer = started(kind, "2d")
    batch = next(trainer.dataloader_train)
    for scale in as_list(batch["target"]):
        scale[scale == 4] = 0
    assert np.isfinite(trainer.train_step(batch)["loss"])
    _, gradient = loss_and_gradient(trainer, batch["target"])
    background = as_list(batch["target"])[0][:, 0] == 0
    # Where the mask says nothing, spleen is as welcome as background.
    assert torch.equal(gradient[:, 4][background].sign(), gradient[:, 0][background].sign())
    assert gradient[:, 4][background].mean() < 0


@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
def test_running_by_sample_gives_the_batchs_gradients_and_keeps_less_than_the_stock_network(configuration):
    prepare(configuration)
    trainer = started(SGUNetTrainer, configuration)
    arguments = (trainer.plans_manager, trainer.configuration_manager, 1, trainer.label_manager.num_segmentation_heads)
    whole, dense = (kind.build_network_architecture(*arguments) for kind in (SGUNetTrainer, stock.nnUNetTrainer))
    whole.load_state_dict(trainer.network.state_dict())
    batch = torch.randn(2, 1, *trainer.configuration_manager.patch_size, dtype=torch.float64)
    ours, expected = (
        torch.autograd.grad(sum(out.square().mean() for out in network.double()(batch)), trainable)
        for network in (trainer.network, whole)
        for trainable in [[weight for weight in network.parameters() if weight.requires_grad]]
    )
    torch.testing.assert_close(ours, expected)

    def kept(network):
        sizes = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.update({t.data_ptr(): t.numel()}) or t, lambda t: t
        ):
            network(batch)
        return sum(sizes.values())

    assert kept(trainer.network) < kept(dense.double())


def test_the_loss_is_nnunets_plus_theta1_times_the_shape_loss():
    class Tuned(SGUNetTrainer):
        delta, theta1, theta2 = 0.5, 3.0, 0.2

    prepare("2d")
    ours, theirs = started(Tuned, "2d"), started(stock.nnUNetTrainer, "2d")
    target = next(ours.dataloader_train)["target"]
    (total, gradient), (plain, plain_gradient) = loss_and_gradient(ours, target), loss_and_gradient(theirs, target)
    assert total == pytest.approx(plain + 3 * ours.guidance.terms["shape"].item())
    assert (gradient - plain_gradient).norm() > 0.01 * plain_gradient.norm()
    assert ours.guidance.theta2 == 0.2
    assert ours.optimizer.defaults == theirs.optimizer.defaults
    default = started(SGUNetTrainer, "2d")
    assert count_parameters(default.network) < count_parameters(ours.network) < count_parameters(theirs.network) / 4


@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize("labels", [ORGANS, REGIONS], ids=["labels", "regions"])
def test_ignored_voxels_reach_no_loss(kind, labels):
    prepare("2d", labels=with_ignore(labels))
    trainer = started(kind, "2d")
    target = next(trainer.dataloader_train)["target"]
    full = as_list(target)[0]
    full[:, -1, :, :9] = IGNORE if labels is ORGANS else 1
    ignored = full == IGNORE if labels is ORGANS else full[:, -1:]
    size = loss_and_gradient(trainer, target)[1].abs().sum(1, keepdim=True)
    assert size[ignored].max() == 0 < size[~ignored].min()

    for scale in as_list(target):
        scale[:, -1] = IGNORE if labels is ORGANS else 1
    loss, gradient = loss_and_gradient(trainer, target)
    assert np.isfinite(loss) and not gradient.any() and trainer.guidance.terms["shape"] == 0


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_batch_with_no_organ_trains(kind):
    prepare("3d_fullres")
    trainer = started(kind, "3d_fullres")
    batch, before = next(trainer.dataloader_train), weights(trainer.network)
    for scale in as_list(batch["target"]):
        scale.zero_()
    assert all(np.isfinite(value) for _ in range(3) for value in trainer.train_step(batch).values())
    assert weights(trainer.network).isfinite().all() and not torch.equal(weights(trainer.network), before)


@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
def test_the_right_kidney_stays_on_the_right(configuration):
    class Mirrored(SGUNetTrainer):
        mirror = True

    def swapped_share(trainer):
        swapped = []
        for _ in range(60):
            for mask in next(trainer.dataloader_train)["target"][0]:
                right, left = ((mask == label).nonzero()[:, -1].float().mean() for label in (2, 3))
                if (right + left).isfinite():
                    swapped.append(bool(right > left))
        assert len(swapped) > 10
        return np.mean(swapped)

    prepare(configuration)
    ours, mirrored = started(SGUNetTrainer, configuration), started(Mirrored, configuration)
    assert swapped_share(ours) == 0 < swapped_share(mirrored)
    assert ours.inference_allowed_mirroring_axes is None and mirrored.inference_allowed_mirroring_axes


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_resumed_run_takes_the_same_steps(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("SGUNET_EPOCHS", "2")
    monkeypatch.setenv("SGUNET_STEPS_PER_EPOCH", "3")
    prepare("2d")
    first, path = started(kind, "2d"), tmp_path / "checkpoint.pth"
    train_epoch(first)
    first.current_epoch -= 1  # nnU-Net saves before it counts the epoch
    first.save_checkpoint(str(path))
    first.current_epoch += 1
    assert torch.load(path, weights_only=True)["trainer_name"] == kind.__name__
    for variable in ("SGUNET_EPOCHS", "SGUNET_STEPS_PER_EPOCH"):  # as in a new shell
        monkeypatch.delenv(variable)
    second = new_trainer(kind, "2d")
    second.load_checkpoint(str(path))
    assert (second.num_epochs, second.num_iterations_per_epoch, second.num_val_iterations_per_epoch) == (2, 3, 1)
    batch = next(first.dataloader_train)
    for trainer in (first, second):
        torch.manual_seed(0)
        trainer.on_train_epoch_start()
        trainer.on_train_epoch_end([trainer.train_step(copy.deepcopy(batch)) for _ in range(3)])
    assert torch.equal(weights(first.network), weights(second.network))
    assert torch.equal(weights(first.guidance), weights(second.guidance))
    assert len(second.logger.get_value("shape_loss", None)) == 2


def test_a_failed_save_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    prepare("2d")
    trainer = trained(SGUNetTrainer, "2d")
    path = Path(trainer.output_folder, "checkpoint_final.pth")
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError):
        trainer.save_checkpoint(str(path))
    assert path.read_bytes() == before


def test_a_nan_loss_stops_the_run_before_any_checkpoint():
    prepare("2d")
    trainer = new_trainer(SGUNetTrainer, "2d")
    trainer.initialize()
    next(trainer.network.parameters()).data.fill_(np.nan)
    with pytest.raises(FloatingPointError, match="nan in epoch 0"):
        trainer.run_training()
    assert not list(Path(trainer.output_folder).glob("*.pth"))


@pytest.mark.parametrize("kind", TRAINERS)
def test_the_schedules_follow_a_shortened_run(kind, monkeypatch):
    monkeypatch.setenv("SGUNET_EPOCHS", "12")
    monkeypatch.setenv("SGUNET_STEPS_PER_EPOCH", "1")
    prepare("2d")
    trainer = started(kind, "2d")
    paper = kind.preset.network == "paper"  # as in the bundle: no ramp, and Adam on every step
    assert trainer.guidance.weight(trainer.progress) == 5 * paper
    assert (type(trainer.guidance.optimizer).__name__, trainer.guidance.interval) == (
        ("Adam", 1) if paper else ("Muon", 3)
    )
    trainer.current_epoch = 11
    assert len(train_epoch(trainer)) == 1
    assert 0 < trainer.optimizer.param_groups[0]["lr"] < 0.15 * trainer.initial_lr
    assert f"shape_weight {kind.theta1:.3f}" in Path(trainer.log_file).read_text()


@pytest.mark.parametrize("value", ["0", "-3", "1.5", "many"])
def test_a_bad_length_is_refused(value, monkeypatch):
    prepare()
    monkeypatch.setenv("SGUNET_EPOCHS", value)
    with pytest.raises(SystemExit, match="SGUNET_EPOCHS"):
        new_trainer(SGUNetTrainer, "2d")


@pytest.mark.parametrize("kind", TRAINERS)
def test_pretrained_weights_carry_over_to_other_labels(kind, tmp_path, monkeypatch):
    prepare("2d")
    source = trained(kind, "2d")
    use_folder(tmp_path / "other", monkeypatch)
    prepare("2d", labels=REGIONS)
    target = started(kind, "2d")
    assert not torch.equal(weights(source.network.encoder), weights(target.network.encoder))
    load_pretrained_weights(target.network, f"{source.output_folder}/checkpoint_final.pth")
    assert torch.equal(weights(source.network.encoder), weights(target.network.encoder))
    assert np.isfinite(train_epoch(target)[-1]["loss"])


def test_the_cascade_trains_on_the_low_resolution_masks(tmp_path, monkeypatch):
    monkeypatch.setattr(stock, "default_num_processes", 1)  # nnU-Net reads its variable on import
    prepare("3d_lowres", "3d_fullres")
    trained(SGUNetTrainer, "3d_lowres").perform_actual_validation()
    cascade = trained(SGUNetTrainer, "3d_cascade_fullres")
    assert next(cascade.dataloader_train)["data"].shape[1] == 1 + 4
    with pytest.raises(InputError, match="cascade"):
        export_nnunet(Path(cascade.output_folder_base), tmp_path / "model.onnx")


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_mixed_precision_overflow_harms_neither_network(kind):
    prepare("2d")
    trainer = started(kind, "2d")
    trainer.grad_scaler = torch.GradScaler("cpu", init_scale=2.0**60, backoff_factor=2.0**-52)
    trainer.network.forward = torch.autocast("cpu", torch.float16)(trainer.network.forward)
    batch, before = next(trainer.dataloader_train), weights(trainer.network)
    trainer.train_step(batch)
    assert torch.equal(weights(trainer.network), before)
    trainer.train_step(batch)
    assert not torch.equal(weights(trainer.network), before)
    assert weights(trainer.network).isfinite().all() and weights(trainer.guidance).isfinite().all()


@pytest.mark.full
@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
def test_the_network_compiles_as_one_graph(kind, configuration):
    prepare(configuration)
    trainer = started(kind, configuration)
    names = list(trainer.network.state_dict())
    torch.compiler.reset()
    trainer.network = torch.compile(trainer.network, backend="aot_eager", fullgraph=True)
    assert np.isfinite(train_epoch(trainer)[-1]["loss"])
    trainer.on_train_end()
    saved = torch.load(f"{trainer.output_folder}/checkpoint_final.pth", weights_only=True)
    assert list(saved["network_weights"]) == names


def train_as_rank(rank, folder):
    """nnU-Net's own DDP set-up insists on CUDA, so this wraps the network once the trainer is ready."""
    torch.manual_seed(rank)
    np.random.seed(rank)
    trainer = started(SGUNetTrainer, "2d", fold=rank)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    trainer.is_ddp, trainer.local_rank = True, rank
    trainer.segmentation_loss = trainer._build_loss()
    trainer.network = DistributedDataParallel(trainer.network)
    before = weights(trainer.guidance)
    train_epoch(trainer)
    trainer.save_checkpoint(str(folder / f"checkpoint_{rank}.pth"))
    torch.save([before, weights(trainer.guidance), weights(trainer.network)], folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_ranks_keep_the_same_autoencoder(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    prepare("2d")
    torch.multiprocessing.spawn(train_as_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert list(map(torch.equal, first, second)) == [False, True, True]
    assert not torch.equal(first[0], first[1])
    assert [path.name for path in tmp_path.glob("*.pth")] == ["checkpoint_0.pth"]
