import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt

from sgunet_plugin.nn import losses
from sgunet_plugin.nn.autoencoder import ShapeAutoencoder
from sgunet_plugin.nn.networks import FastSGUNet, PaperSGUNet
from sgunet_plugin.nn.ultralight import UltralightConv
from sgunet_plugin.training.loop import at_one_offset
from sgunet_plugin.training.optimizers import Muon
from sgunet_plugin.training.shape_guidance import ShapeGuidance


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def blobs(batch, organs, size):
    """Label maps with a few smooth shapes."""
    noise = torch.randn(batch, organs + 1, *(max(2, side // 8) for side in size))
    noise[:, 0] += 0.5
    return F.interpolate(noise, size, mode="bilinear" if len(size) == 2 else "trilinear").argmax(1, keepdim=True)


def changed(module, before):
    return [name for name, value in module.named_parameters() if not torch.equal(value, before[name])]


def snapshot(module):
    return copy.deepcopy(dict(module.named_parameters()))


@pytest.mark.parametrize(("delta", "count"), [(0.25, 2_202_536), (0.5, 4_388_616), (0.75, 6_574_696), (1, 8_760_776)])
def test_paper_network_has_the_released_networks_live_parameters(delta, count):
    assert sum(p.numel() for p in PaperSGUNet(1, 2, delta=delta).parameters()) == count


@given(st.data(), st.sampled_from([2, 3]))
def test_ultralight_convolution_is_squeeze_then_a_kernel_per_axis_then_pointwise(data, dims):
    kernel, stride, dilation = (
        data.draw(st.tuples(*[st.sampled_from(options)] * dims)) for options in ([1, 3, 5], [1, 2], [1, 2])
    )
    conv = UltralightConv(8, 5, kernel, delta=0.5, stride=stride, dilation=dilation)
    x = torch.randn(2, 8, *(7, 10, 9)[-dims:])
    convolve = F.conv2d if dims == 2 else F.conv3d
    expected = convolve(x, conv.squeeze.weight.view(4, 8, *[1] * dims))
    for axis, taps in enumerate(conv.taps):
        on_axis = [
            [v[axis] if a == axis else d for a in range(dims)]
            for v, d in ((kernel, 1), (stride, 1), (conv.padding, 0), (dilation, 1))
        ]
        expected = convolve(expected, taps.view(4, 1, *on_axis[0]), None, *on_axis[1:], groups=4)
    expected = convolve(expected, conv.pointwise.weight.view(5, 4, *[1] * dims))
    torch.testing.assert_close(conv(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("geometry", [{"dilation": (6, 6)}, {"dilation": (2, 2, 2)}, {"stride": (2, 2, 2)}])
def test_gradients_in_bfloat16_are_those_in_float32(geometry):
    dims = len(*geometry.values())
    conv = UltralightConv(64, 16, (3,) * dims, delta=None, **geometry)
    x = torch.randn(2, *(8, 32, 32)[-dims:], 64).movedim(-1, 1)
    gradients = []
    for reduced in (False, True):
        with torch.autocast("cpu", torch.bfloat16, reduced):
            loss = conv(x).float().square().sum()
        gradients.append(torch.cat(torch.autograd.grad(loss, list(conv.taps))))
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()


@pytest.mark.parametrize("kind", [FastSGUNet, PaperSGUNet])
@pytest.mark.parametrize("strides", [[(2, 2), (2, 2), (1, 2)], [(1, 2, 2), (1, 2, 2), (2, 2, 2)]])
def test_networks_keep_the_size_use_every_parameter_and_keep_samples_apart(kind, strides):
    network = kind(2, 3, strides).eval()
    x = torch.randn(2, 2, *(2 * side for side in network.divisor))
    logits = network(x)
    assert logits.shape == (2, 3, *x.shape[2:])
    torch.testing.assert_close(network(x[1:]), logits[1:], atol=1e-4, rtol=1e-4)
    logits.square().sum().backward()
    assert [name for name, p in network.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize("size", [(24, 31), (9, 20, 14)])
def test_signed_distances_are_euclidean_scaled_and_zero_for_an_absent_organ(size):
    masks = losses.organ_masks(blobs(1, 1, size), 2)
    inside = masks[0, 0].numpy() > 0
    reach = losses.DISTANCE_REACH
    expected = np.clip(distance_transform_edt(~inside) - distance_transform_edt(inside), -reach, reach) / reach
    distances = losses.signed_distances(masks)
    np.testing.assert_allclose(distances[0, 0], expected, atol=1e-6)
    assert not distances[0, 1].any()


def test_segmentation_loss_is_cross_entropy_plus_alpha_times_boundary():
    labels, logits = blobs(2, 3, (16, 16)), torch.randn(2, 4, 16, 16)
    masks = losses.organ_masks(labels, 3)
    boundary = losses.boundary_loss(logits.softmax(1)[:, 1:], masks)
    torch.testing.assert_close(
        losses.SegmentationLoss()(logits, labels), F.cross_entropy(logits, labels[:, 0]) + boundary / 2
    )
    assert losses.boundary_loss(masks, masks) < losses.boundary_loss(masks.roll(2, -1), masks)


def test_latent_stays_bounded_however_large_the_weights_grow():
    autoencoder = ShapeAutoencoder(2, 2)
    for parameter in autoencoder.parameters():
        parameter.data *= 50
    one, other = (autoencoder.encode(torch.rand(1, 2, 18, 21)) for _ in range(2))
    torch.testing.assert_close(one.norm(dim=1), torch.ones(1, 5, 6))
    assert 0 < losses.shape_loss(one, other) <= 4


@pytest.mark.parametrize("organs", [1, 3])
@pytest.mark.parametrize("size", [(16, 16), (4, 16, 16)])
def test_each_half_step_changes_only_its_own_network(organs, size):
    segmenter = FastSGUNet(1, organs + 1, [(1,) * len(size), (2,) * len(size)])
    optimizer = torch.optim.SGD(segmenter.parameters(), 0.1)
    guidance = ShapeGuidance(organs, size)
    segmenter_before, saae_before = snapshot(segmenter), snapshot(guidance)

    guidance.loss(segmenter(torch.rand(2, 1, *size)), blobs(2, organs, size)).backward()  # the shape loss alone
    optimizer.step()
    assert "stem.0.weight" in changed(segmenter, segmenter_before)
    assert changed(guidance, saae_before) == []
    assert all(parameter.grad is None for parameter in guidance.parameters())

    optimizer.zero_grad()
    segmenter_before = snapshot(segmenter)
    guidance.step()
    assert len(changed(guidance, saae_before)) == len(saae_before)
    assert changed(segmenter, segmenter_before) == []
    assert all(parameter.grad is None for parameter in segmenter.parameters())


def test_the_saae_pushes_the_shape_loss_up_and_learns_to_reconstruct():
    size, shape_losses = (32, 32), {}
    for theta2 in (0, 5):
        torch.manual_seed(0)
        guidance = ShapeGuidance(2, size, theta2=theta2, interval=1)
        for _ in range(100):
            labels = blobs(4, 2, size)
            logits = 8.0 * F.one_hot(labels[:, 0].roll(1, -1), 3).movedim(-1, 1)
            shape_losses[theta2] = guidance.loss(logits, labels, progress=0.5)
            guidance.step()
        if theta2 == 0:
            unseen = blobs(4, 2, size)
            assert losses.dice_loss((guidance.reconstruct(unseen) > 0.5).float(), losses.organ_masks(unseen, 2)) < 0.1
    assert shape_losses[5] > 2 * shape_losses[0]


def test_theta1_ramps_in():
    guidance = ShapeGuidance(1, (8, 8), theta1=4, ramp=(0.2, 0.6))
    assert [guidance.weight(progress) for progress in (0, 0.2, 0.4, 0.6, 1)] == pytest.approx([0, 0, 2, 4, 4])


def test_scores_at_one_offset_are_those_of_bilinear_upsampling():
    logits = torch.randn(2, 3, 2, 6, 5)
    full = F.interpolate(logits, scale_factor=(1, 2, 2), mode="trilinear")
    for _ in range(12):
        sampled, expected = at_one_offset(logits, full)
        torch.testing.assert_close(sampled[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1])


def test_muon_resumes_exactly_from_its_state():
    def step(network, optimizer):
        optimizer.zero_grad()
        network(torch.linspace(0, 1, 256).view(1, 1, 16, 16)).square().mean().backward()
        optimizer.step()

    network = FastSGUNet(1, 2, [(2, 2), (2, 2)])
    optimizer = Muon(network.parameters())
    step(network, optimizer)
    twin = copy.deepcopy(network)
    resumed = Muon(twin.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(network, optimizer)
    step(twin, resumed)
    assert changed(twin, snapshot(network)) == []


@pytest.mark.parametrize(
    ("logits", "target", "cause"),
    [
        (torch.zeros(2, 2, 8, 8), torch.full((2, 1, 8, 8), 255, dtype=torch.uint8), "whole numbers from 0 to 1"),
        (torch.zeros(2, 2, 8, 8), torch.full((2, 1, 8, 8), 0.7), "whole numbers"),
        (torch.zeros(2, 2, 8, 8), torch.zeros(1, 1, 8, 8), "shape"),
        (torch.zeros(2, 1, 8, 8), torch.zeros(2, 1, 8, 8), "regions=True"),
        ([torch.zeros(2, 2, 8, 8)], torch.zeros(2, 1, 8, 8), "finest output"),
    ],
)
def test_guidance_refuses_what_it_would_misread(logits, target, cause):
    with pytest.raises(ValueError, match=cause):
        ShapeGuidance(1, (8, 8)).loss(logits, target)


def test_guidance_takes_boolean_labels_with_no_channel_axis():
    guidance, logits, target = ShapeGuidance(1, (8, 8)), torch.randn(2, 2, 8, 8), torch.rand(2, 8, 8) > 0.5
    assert guidance.loss(logits, target) == guidance.loss(logits, target[:, None].long())
