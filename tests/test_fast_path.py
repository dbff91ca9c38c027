"""The training route against the dense route that prediction uses, and the model's other
shortcuts against torchvision."""

import math
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import TABLE_1, recipe_of, write_split
from hypothesis import given, settings
from hypothesis import strategies as st

from repro.backend.device import Device
from repro.backend.source import Source
from repro.backend.weights import starting_weights
from repro.collector import collector_paused
from repro.data.plan import View
from repro.engine.loader import Batches
from repro.engine.predict import build_model
from repro.model.backbone import ResNet
from repro.model.boxes import best_after_nms, decode, encode
from repro.model.fpn import FPN


def seeded(model):
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    model.load_state_dict(starting_weights(shapes, 0, None))
    return model


def dense_rpn_losses(model, batch):
    """Runs the pyramid and the head over whole maps, then reads each sampled anchor."""
    features = model.backbone(model.normalise(batch))
    features = model.pyramid(features) if model.pyramid else features
    samples = batch.anchor_samples
    logits = []
    offsets = []
    for level, cells in samples.cells.items():
        head = model.rpn.head(level)
        hidden = head.hidden(features[level]).relu()
        image, row, column = cells.T
        logits.append(head.objectness(hidden)[image, :, row, column].flatten())
        offsets.append(head.offsets(hidden)[image, :, row, column].reshape(-1, 4))
    logits = torch.cat(logits)[samples.places]
    offsets = torch.cat(offsets)[samples.places]

    positive = samples.positive
    weights = samples.weights.double()
    class_loss = -F.logsigmoid(torch.where(positive, logits, -logits))
    error = (offsets[positive] - encode(samples.anchors[positive], samples.objects[positive])).abs()
    box_loss = torch.where(error < 1 / 9, 4.5 * error**2, error - 1 / 18).sum(dim=1)
    return {"rpn_class": class_loss @ weights, "rpn_box": box_loss @ weights[positive]}


def gradients(model, losses):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(
        sum(losses.values()), trained, allow_unused=True, materialize_grads=True
    )


CORNERS = [
    (0, 0, 9, 9),
    (151, 0, 9, 9),
    (0, 87, 9, 9),
    (140, 70, 20, 26),
    (0, 0, 160, 96),
    (20, 10, 70, 60),
]
SCENES = {
    "objects at the borders": ([(96, 160, CORNERS), (96, 130, CORNERS[::2])], (96, 160)),
    "odd sizes": ([(65, 97, [(60, 30, 37, 35)]), (33, 70, [(1, 2, 30, 30)])], (96, 160)),
    "one image with no objects": ([(96, 96, []), (90, 96, [(9, 9, 50, 60)])], (96, 96)),
    "no objects at all": ([(32, 40, []), (40, 32, [])], (64, 64)),
}


def training_batch(recipe, device, scene, folder):
    images, canvas = SCENES[scene]
    source = Source(write_split(folder, images).stored_in(folder, "a"))
    views = [
        View(index, image[:2], canvas, sample_seed=(index,)) for index, image in enumerate(images)
    ]
    [batch] = Batches(recipe, source, device, training=True)[views]
    return batch


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("row", [*TABLE_1, "head-per-level", "p2-p5", "joint"])
def test_loss_and_gradients_are_those_of_the_dense_path(row, scene, tmp_path):
    recipe = recipe_of(row, "backbone.train_norms=true")
    device = Device(precision="fp64")
    model = seeded(build_model(recipe, 2, device))
    batch = training_batch(recipe, device, scene, tmp_path)

    fast = {name: loss for name, loss in model(batch).items() if name.startswith("rpn")}
    dense = dense_rpn_losses(model, batch)

    torch.testing.assert_close(fast, dense, rtol=1e-9, atol=0)
    for ours, expected in zip(gradients(model, fast), gradients(model, dense), strict=True):
        assert (ours - expected).abs().max() <= 1e-9 * expected.abs().max()
    assert dense["rpn_class"] > 0.1


@settings(max_examples=50)
@given(
    st.integers(1, 21),
    st.integers(1, 21),
    st.sampled_from([(True, True), (True, False), (False, True)]),
    st.sampled_from([(2, 3, 4, 5, 6), (2,), (3, 4), (5, 6)]),
    st.booleans(),
)
def test_patches_equal_the_whole_pyramid_at_every_cell_of_any_size(
    height, width, paths, levels, fixed_shapes
):
    torch.manual_seed(0)
    lateral, top_down = paths
    channels_in = dict.fromkeys(range(2, 6), 3)
    fpn = FPN(channels_in, 4, levels, lateral=lateral, top_down=top_down).double()
    features = {
        level: torch.randn(2, 3, math.ceil(height / step), math.ceil(width / step)).double()
        for level, step in {2: 1, 3: 2, 4: 4, 5: 8}.items()
    }
    maps = fpn(features)
    cells = {level: torch.ones_like(values[:, 0]).nonzero() for level, values in maps.items()}

    with pytest.MonkeyPatch.context() as patch:
        for module in ("fpn", "patches"):
            patch.setattr(f"repro.model.{module}.eager_on_cpu", lambda _: not fixed_shapes)
        found = fpn.patches(features, cells)
    for level, patches in found.items():
        expected = (
            F.unfold(maps[level], 3, padding=1)
            .unflatten(1, (4, 3, 3))
            .permute(0, 4, 2, 3, 1)
            .flatten(0, 1)
        )
        torch.testing.assert_close(patches, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("depth", [18, 50, 101])
def test_folded_backbone_is_torchvisions_resnet(depth):
    ours = ResNet(recipe_of("1c", f"backbone.depth={depth}", profile="full").backbone)
    weights = starting_weights(
        {f"backbone.{name}": tensor.shape for name, tensor in ours.state_dict().items()}, 0, None
    )
    ours.load_state_dict(
        {name.removeprefix("backbone."): values for name, values in weights.items()}
    )
    theirs = torchvision.models.get_model(f"resnet{depth}").eval()
    missing = theirs.load_state_dict(ours.state_dict(), strict=False).missing_keys
    assert missing == ["fc.weight", "fc.bias"]
    images = torch.randn(1, 3, 45, 70, generator=torch.Generator().manual_seed(0)).double()

    with torch.no_grad():
        expected = torch.nn.Sequential(*list(theirs.double().children())[:-2])(images)
        assert (ours.double()(images)[5] - expected).abs().max() < 1e-9 * expected.abs().max()


@given(st.integers(0, 10**6), st.integers(0, 300), st.integers(1, 40))
def test_stopping_nms_early_keeps_the_same_boxes(seed, total, count):
    rng = np.random.default_rng(seed)
    corners = torch.from_numpy(rng.uniform(0, rng.choice([3, 30]), (total, 2)))
    boxes = torch.cat([corners, corners + 20], dim=1)
    scores = torch.from_numpy(rng.random(total))
    groups = torch.from_numpy(rng.integers(0, 3, total))

    expected = torchvision.ops.batched_nms(boxes, scores, groups, 0.7)[:count]
    assert best_after_nms(boxes, scores, groups, 0.7, count).tolist() == expected.tolist()
    with patch("repro.model.boxes.eager_on_cpu", return_value=False):  # as a GPU does it
        assert best_after_nms(boxes, scores, groups, 0.7, count).tolist() == expected.tolist()


def test_decoding_undoes_encoding():
    anchors = torch.tensor([[10.0, 20, 50, 40]])
    boxes = torch.tensor([[20.0, 10, 100, 50]])
    offsets = encode(anchors, boxes)
    torch.testing.assert_close(
        offsets, torch.tensor([[0.75, 0, np.log(2), np.log(2)]], dtype=torch.float32)
    )
    torch.testing.assert_close(
        decode(anchors, offsets, torch.tensor([45, 200])), torch.tensor([[20.0, 10, 100, 45]])
    )


def test_under_bf16_boxes_stay_in_32_bits_and_nms_still_removes_copies():
    device = Device(precision="bf16")
    model = seeded(build_model(recipe_of("joint", "roi.score_floor=0"), 80, device))
    far = torch.tensor([[[1000.0, 10, 1300, 310]] * 2])
    size = torch.tensor([[320, 1312]])
    with torch.no_grad(), device.autocast():
        features = model.pyramid(model.backbone(torch.randn(1, 3, 320, 1312)))
        [(boxes, scores, labels)] = model.roi_head.detect(features, far, size)
        proposals = model.rpn.propose(features, size).boxes
    assert features[2].dtype == torch.bfloat16
    assert boxes.dtype == scores.dtype == proposals.dtype == torch.float32
    assert sorted(labels.tolist()) == list(range(80))


@pytest.mark.parametrize("row", ["1c", "joint"])
def test_a_step_frees_its_feature_maps_without_the_cycle_collector(row, tmp_path):
    recipe = recipe_of(row)
    maps = []
    model = seeded(build_model(recipe, 2, Device()))
    model.backbone.register_forward_hook(
        lambda _, __, features: maps.extend(map(weakref.ref, features.values()))
    )
    batch = training_batch(recipe, Device(), "odd sizes", tmp_path)
    with collector_paused():
        sum(model(batch).values()).backward()
        assert [reference() for reference in maps] == [None] * 4
