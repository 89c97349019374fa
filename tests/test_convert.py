import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sgunet_plugin.nn.convert import RECOMPUTED_ABOVE, count_parameters, to_ultralight
from sgunet_plugin.nn.ultralight import UltralightConv

PLAIN, TRANSPOSED = {2: nn.Conv2d, 3: nn.Conv3d}, {2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


@st.composite
def geometries(draw):
    dims = draw(st.sampled_from([2, 3]))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * dims))

    kernel = (*per_axis(1, 4)[1:], draw(st.integers(2, 4)))
    return dims, {
        "kernel_size": kernel,
        "stride": per_axis(1, 3),
        "dilation": per_axis(1, 2),
        "padding": per_axis(0, 2),
    }


@given(geometries(), st.sampled_from(["zeros", "reflect", "replicate", "circular", "same", "valid"]), st.booleans())
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_replacement_is_the_same_convolution_with_a_factored_kernel(geometry, padding, bias):
    dims, options = geometry
    options = options | (
        {"padding": padding, "stride": 1} if padding in ("same", "valid") else {"padding_mode": padding}
    )
    dense = PLAIN[dims](64, 24, bias=bias, dtype=torch.float64, **options)
    network = nn.Sequential(dense)
    assert to_ultralight(network).replaced == ["0"]

    (light,) = (module for module in network.modules() if isinstance(module, UltralightConv))
    axes = "xyz"[:dims]
    factors = (light.pointwise.weight.flatten(1), light.squeeze.weight.flatten(1), *light.taps)
    dense.weight.data = torch.einsum(f"om,mi,{','.join('m' + axis for axis in axes)}->oi{axes}", *factors)
    assert (light.pointwise.bias is not None) == bias
    dense.bias = light.pointwise.bias
    x = torch.randn(2, 64, *(7, 8, 9)[:dims], dtype=torch.float64)
    torch.testing.assert_close(network(x), dense(x))
    assert network(x).is_contiguous()  # or the network's own `view` calls would fail


@given(geometries(), st.booleans())
def test_a_transposed_convolution_keeps_its_output_size(geometry, pad_output):
    dims, options = geometry
    output_padding = [(stride - 1) * pad_output for stride in options["stride"]]
    transposed = TRANSPOSED[dims](64, 32, output_padding=output_padding, **options)
    network = nn.Sequential(transposed)
    assert to_ultralight(network).replaced == ["0"]
    x = torch.randn(1, 64, *(5, 6, 7)[:dims])
    assert network(x).shape == transposed(x).shape
    assert any(isinstance(module, nn.Upsample) for module in network.modules())


def test_a_shared_convolution_stays_shared():
    shared = nn.Conv2d(16, 16, 3, padding=1)
    network = nn.Sequential(shared, nn.ReLU(), shared, nn.ModuleDict({"again": shared}))
    assert to_ultralight(network).replaced == ["0"]
    assert network[0] is network[2] is network[3]["again"] is not shared


def test_device_dtype_and_mode_are_kept():
    network = nn.Sequential(nn.Conv3d(16, 16, 3), nn.ConvTranspose3d(64, 16, 2, 2)).to("meta", torch.bfloat16).eval()
    assert len(to_ultralight(network).replaced) == 2
    assert {(p.device.type, p.dtype) for p in network.parameters()} == {("meta", torch.bfloat16)}
    assert not any(module.training for module in network.modules())


def test_the_report_says_why_each_convolution_was_left():
    tied, twin = nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3)
    twin.weight = tied.weight
    hooked = nn.Conv2d(16, 16, 3)
    hooked.register_forward_hook(lambda module, inputs, output: -output)
    left = {
        "head": (nn.Conv2d(16, 2, 1), "pointwise"),
        "signal": (nn.Conv1d(16, 16, 3), "one-dimensional"),
        "depthwise": (nn.Conv2d(16, 16, 3, groups=16), "grouped"),
        "stem": (nn.Conv2d(1, 16, 3), "with too few input channels"),
        "normed": (nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 16, 3)), "customised"),
        "lazy": (nn.LazyConv2d(16, 3), "customised"),
        "hooked": (hooked, "customised"),
        "fixed": (nn.Conv2d(16, 16, 3).requires_grad_(False), "frozen"),
        "tied": (tied, "with tied weights"),
        "twin": (twin, "with tied weights"),
        "narrow": (nn.Conv2d(64, 1, 3), "already as small"),
    }
    network = nn.ModuleDict({name: conv for name, (conv, _) in left.items()} | {"body": nn.Conv2d(64, 64, 3)})
    report = to_ultralight(network)
    assert report.replaced == ["body"]
    assert report.left == {name: reason for name, (_, reason) in left.items()}
    assert all(network[name] is conv for name, (conv, _) in left.items())
    assert report.parameters_before - report.parameters_after == 64 * 64 * 9 - (64 * 16 + 2 * 3 * 16 + 16 * 64)
    assert "1 convolutions replaced, 11 left" in str(report)


def test_converting_twice_changes_nothing():
    network = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ConvTranspose2d(64, 32, 2, 2))
    to_ultralight(network)
    assert to_ultralight(network).replaced == []


def test_delta_sets_the_size_and_is_checked_before_any_change():
    original = nn.Sequential(nn.Conv2d(128, 128, 3, bias=False))
    sizes = [to_ultralight(copy.deepcopy(original), delta).parameters_after for delta in (0.25, 0.5)]
    assert sizes[1] == 2 * sizes[0]
    with pytest.raises(ValueError, match="delta"):
        to_ultralight(original, 0)
    assert count_parameters(original) == 128 * 128 * 9


def test_a_deep_network_without_normalisation_still_passes_a_signal_and_gradients():
    torch.manual_seed(0)
    network = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1, bias=False) for _ in range(10)))
    to_ultralight(network)
    output = network(torch.randn(2, 64, 16, 16))
    output.square().mean().backward()
    assert 0.03 < output.std() < 30
    assert all(parameter.grad.any() for parameter in network.parameters())


@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_large_input_training_keeps_no_more_than_a_dense_convolution_does(compiled):
    network = nn.Sequential(nn.Conv3d(32, 32, 3, padding=1))
    to_ultralight(network)
    x = torch.randn(1, 32, RECOMPUTED_ABOVE // 32 // 64**2 + 1, 64, 64)

    def kept_and_gradients(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            out = model(x)
        return sum(kept) / x.numel(), torch.autograd.grad(out.square().mean(), list(network.parameters()))

    kept, gradients = kept_and_gradients(torch.compile(network, backend="aot_eager") if compiled else network)
    kept_otherwise, expected = kept_and_gradients(network.eval())
    assert kept < 1.1 < 2.9 < kept_otherwise
    torch.testing.assert_close(gradients, expected)
