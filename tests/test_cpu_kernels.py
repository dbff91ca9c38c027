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


@settings(max_examples=40)
@given(seeds, st.integers(1, 3), sides, sides, st.sampled_from([1, 2]), st.sampled_from([3, 1100]))
def test_the_3x3_convolution(seed, count, height, width, stride, tiles_at_once):
    torch.manual_seed(seed)
    inputs = (
        random_map(count, 3, height, width),
        random_map(5, 3, 3, 3),
        torch.randn(5).double().requires_grad_(),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_TILES_AT_ONCE", tiles_at_once)
        ours = winograd.Conv3x3.apply(*inputs, stride)
        assert_same_with_gradients(ours.relu_(), F.conv2d(*inputs, stride, 1).relu(), inputs)


def test_winograd_in_32_bits_is_within_2e_5_of_the_largest_value():
    torch.manual_seed(0)
    x = random_map(1, 128, 78, 82, dtype=torch.float32)
    weight = random_map(128, 128, 3, 3, dtype=torch.float32)
    ours = conv2d(x, weight, torch.zeros(128))
    assert type(ours.grad_fn).__name__ == "Conv3x3Backward"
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


@settings(max_examples=40)
@given(seeds, st.integers(1, 3), sides, sides, st.sampled_from([1, 2]), st.booleans())
def test_the_1x1_convolution_by_either_library(seed, count, height, width, stride, by_blas):
    torch.manual_seed(seed)
    inputs = (
        random_map(count, 9, height, width),
        random_map(5, 9, 1, 1),
        torch.randn(5).double().requires_grad_(),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pointwise, "has_only_avx2", lambda: by_blas)
        ours = pointwise.Conv1x1.apply(*inputs, stride)
        assert_same_with_gradients(ours.relu_(), F.conv2d(*inputs, stride).relu(), inputs)
