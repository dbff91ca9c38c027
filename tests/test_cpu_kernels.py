"""Our routes on a CPU against PyTorch's and torchvision's operators, with their gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import recipe_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import ops

from repro.kernels import pointwise, sparse_pooling, winograd
from repro.kernels.convolution import conv2d
from repro.kernels.tap_by_tap import TapByTap
from repro.model import roi_pooling

seeds = st.integers(0, 10**6)
sides = st.integers(1, 23)


def random_map(*shape, dtype=torch.float64):
    values = torch.randn(shape, dtype=dtype)
    return values.contiguous(memory_format=torch.channels_last).requires_grad_()


def assert_same_with_gradients(ours, expected, inputs, tolerance=1e-11):
    """`tolerance` is a share of each tensor's largest value, or of 1 if that is more."""
    upstream = torch.randn_like(expected)

    def with_gradients(output):
        return output, *torch.autograd.grad(output, inputs, upstream, materialize_grads=True)

    for actual, wanted in zip(with_gradients(ours), with_gradients(expected), strict=True):
        largest = max([1, *wanted.abs().flatten().tolist()])
        torch.testing.assert_close(actual, wanted, rtol=0, atol=tolerance * largest)


def convolution_inputs(count, height, width, side):
    bias = torch.randn(5).double().requires_grad_()
    return random_map(count, 9, height, width), random_map(5, 9, side, side), bias


@settings(max_examples=60)
@given(
    seeds,
    st.integers(1, 3),
    sides,
    sides,
    st.sampled_from([27, 200_000]),
    st.sampled_from([0, 0.02, 0.2, 1]),
    st.booleans(),
)
def test_winograd(seed, count, height, width, values_at_once, share_read, by_blas):
    torch.manual_seed(seed)
    inputs = convolution_inputs(count, height, width, side=3)
    is_read = torch.rand(count, 1, height, width) < share_read  # elsewhere the gradient is zero
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_VALUES_AT_ONCE", values_at_once)
        patch.setattr(pointwise, "has_only_avx2", lambda: by_blas)
        ours = winograd.Winograd.apply(*inputs).relu_()
        expected = F.conv2d(*inputs, padding=1).relu()
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-10)
        assert_same_with_gradients(ours * is_read, expected * is_read, inputs)


def test_winograd_skips_no_tile_whose_gradient_is_tiny_or_nan():
    torch.manual_seed(0)
    x, weight, bias = (part.float() for part in convolution_inputs(1, 16, 16, side=3))
    upstream = torch.zeros(1, 5, 16, 16)
    upstream[0, 0, 1, 1] = 1e-30  # its square is zero in 32 bits
    upstream[0, 0, 14, 14] = torch.nan
    [found] = torch.autograd.grad(winograd.Winograd.apply(x, weight, bias), x, upstream)
    [expected] = torch.autograd.grad(F.conv2d(x, weight, bias, padding=1), x, upstream)
    torch.testing.assert_close(found[..., :8, :8], expected[..., :8, :8], rtol=0, atol=1e-34)
    assert found[..., 14, 14].isnan().all()


@settings(max_examples=60)
@given(seeds, st.integers(1, 3), sides, sides, st.integers(1, 5), st.integers(1, 2), st.booleans())
def test_the_gradient_tap_by_tap(seed, count, height, width, side, stride, by_blas):
    torch.manual_seed(seed)
    inputs = convolution_inputs(count, height, width, side)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pointwise, "has_only_avx2", lambda: by_blas)
        ours = TapByTap.apply(*inputs, stride).relu_()
        assert_same_with_gradients(ours, F.conv2d(*inputs, stride, side // 2).relu(), inputs)


@pytest.mark.parametrize("side", [1, 3])
def test_a_maps_gradient_stays_channels_last(side):
    """Or each layer before it would copy its maps, forth and back."""
    x, weight, bias = convolution_inputs(2, 12, 12, side)
    result = TapByTap.apply(x, weight, bias, 2)
    [gradient] = torch.autograd.grad(result, x, torch.ones_like(result))
    assert gradient.is_contiguous(memory_format=torch.channels_last)


def test_a_32_bit_map_can_be_trained_on_under_autocast():
    torch.manual_seed(0)
    x = random_map(1, 16, 220, 220, dtype=torch.float32)
    weight = random_map(8, 16, 3, 3, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours = conv2d(x, weight, torch.zeros(8), stride=2)
        expected = F.conv2d(x, weight, stride=2, padding=1)
    assert type(ours.grad_fn).__name__ == "TapByTapBackward"
    assert_same_with_gradients(ours, expected, [x, weight], 2e-2)


def test_winograd_in_32_bits_is_within_2e_5_of_the_largest_value():
    torch.manual_seed(0)
    x = random_map(1, 128, 78, 82, dtype=torch.float32)
    weight = random_map(128, 128, 3, 3, dtype=torch.float32)
    ours = conv2d(x, weight, torch.zeros(128))
    assert type(ours.grad_fn).__name__ == "WinogradBackward"
    expected = F.conv2d(x.double(), weight.double(), padding=1).float()
    assert_same_with_gradients(ours, expected, [x, weight], 2e-5)


@settings(max_examples=60)
@given(
    seeds, sides, sides, st.integers(1, 30), st.sampled_from([7, 14]), st.booleans(), st.booleans()
)
def test_roi_pool_and_roi_align(seed, height, width, count, side, on_edges, in_32_bits):
    torch.manual_seed(seed)
    dtype = torch.float32 if in_32_bits else torch.float64
    tolerance = 1e-5 if in_32_bits else 1e-11
    feature = random_map(2, 3, height, width, dtype=dtype)
    images = torch.randint(2, (count,))
    corners = torch.rand(count, 2, 2, dtype=dtype) * torch.tensor([width, height])
    if on_edges:  # halves fall on the edges of cells and bins
        corners = (2 * corners).round() / 2
    boxes = corners.sort(dim=1).values.flatten(1)
    rois = torch.cat([images[:, None], boxes], dim=1)

    ours = sparse_pooling.roi_pool(feature, images, boxes, side).permute(0, 3, 1, 2)
    assert_same_with_gradients(ours, ops.roi_pool(feature, rois, side), [feature], tolerance)

    has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    ours = sparse_pooling.roi_align(feature, images[has_area], boxes[has_area], side)
    expected = ops.roi_align(feature, rois[has_area], side, aligned=True)
    assert_same_with_gradients(ours.permute(0, 3, 1, 2), expected, [feature], tolerance)


@pytest.mark.parametrize("recipe", ["paper", "1x"])
def test_the_fixed_shape_pooling_of_a_gpu_is_the_same_function(recipe, monkeypatch):
    torch.manual_seed(0)
    features = {level: random_map(2, 4, 192 >> level, 256 >> level) for level in range(2, 6)}
    corners = np.random.default_rng(0).uniform(0, [256, 192], (2, 60, 2, 2))
    boxes = torch.from_numpy(np.sort(corners, axis=2)).flatten(2)
    sizes = torch.tensor([[192, 256]] * 2)
    pooling = roi_pooling.RoiPooling(recipe_of("2c", recipe=recipe))
    assert pooling.levels(boxes, sizes).unique().tolist() == [2, 3, 4, 5]

    ours = pooling(features, boxes, sizes)
    monkeypatch.setattr(roi_pooling, "eager_on_cpu", lambda _: False)
    monkeypatch.setattr(roi_pooling, "_MOST_POOLED_VALUES", 50 * 4 * 7 * 7)  # so, in three calls
    assert_same_with_gradients(ours, pooling(features, boxes, sizes), list(features.values()))
