"""Window matching against MMDetection's assigner, which fills a table of objects by anchors."""

from baselines.mmdetection import operators  # noqa: F401  # isort: skip

import numpy as np
import pytest
import torch
from helpers import recipe_of
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.models.task_modules import MaxIoUAssigner
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from repro.data.coco import read_annotations
from repro.data.geometry import place_boxes, resized, round_up
from repro.model import matching
from repro.model.anchors import AnchorGrid, cell_anchors
from repro.model.matching import match_anchors, sample_anchors

init_default_scope("mmdet")


def assert_plain_labels(recipe, size, boxes):
    grid = AnchorGrid(recipe, size)
    boxes = np.array(boxes, dtype=np.float32).reshape(-1, 4)
    rpn = recipe.rpn
    matches = match_anchors(grid, boxes, rpn)
    # MMDetection's labels: -1 for unused, 0 for negative, and from 1 on for an object.
    labels = -matches.not_negative.astype(int)
    labels[matches.positives] = matches.objects + 1

    assigner = MaxIoUAssigner(rpn.positive_iou, rpn.negative_iou, max(rpn.best_anchor_floor, 1e-30))
    objects = InstanceData(
        bboxes=torch.from_numpy(boxes), labels=torch.zeros(len(boxes), dtype=torch.long)
    )
    anchors = torch.from_numpy(grid.all_boxes())
    np.testing.assert_array_equal(
        labels, assigner.assign(InstanceData(priors=anchors), objects).gt_inds
    )
    np.testing.assert_array_equal(
        matches.best_iou, assigner.iou_calculator(objects.bboxes, anchors).amax(dim=1)
    )
    return matches


# Whole and half pixels make ties. Thin, tiny and outlying boxes are the windows' edge cases.
coordinate = st.one_of(
    st.integers(-40, 400).map(lambda half: half / 2), st.floats(-20, 200, width=32)
)
side = st.one_of(st.sampled_from([0.02, 1, 4, 8, 16, 32, 64]), st.floats(0.5, 200, width=32))
box = st.builds(
    lambda x, y, width, height: (x, y, x + width, y + height), coordinate, coordinate, side, side
)


@settings(max_examples=300)
@given(
    st.sampled_from(["1a", "1b", "1c", "1f"]),
    st.sampled_from(["paper", "1x"]),
    st.sampled_from([0.1, 0.25, 1]),
    st.tuples(st.integers(1, 200), st.integers(1, 200)),
    st.lists(box, max_size=8),
    st.sampled_from([1, 2]),
)
def test_labels_are_the_plain_methods(row, recipe_name, scale, size, boxes, copies):
    recipe = recipe_of(row, f"input.object_scale={scale}", recipe=recipe_name)
    assert_plain_labels(recipe, size, boxes * copies)


@pytest.mark.parametrize("row", ["1a", "1b", "1c", pytest.param("1f", marks=pytest.mark.slow)])
def test_labels_on_real_boxes_at_full_size(row, real_data):
    split = read_annotations(real_data / "coco-sample/annotations/instances_val2017.json")
    recipe = recipe_of(row, profile="full")
    for image in range(0, len(split), 20 if row == "1f" else 5):
        size = resized(split.sizes[image], recipe.input)
        boxes = place_boxes(split.objects(image)[0], split.sizes[image], size, flip=image % 2 == 1)
        assert_plain_labels(recipe, tuple(map(round_up, size)), boxes)


def test_a_crowded_image_is_matched_in_pieces_with_the_same_labels(monkeypatch):
    monkeypatch.setattr(matching, "_PAIRS_AT_ONCE", 500)
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 140, (2000, 2))
    assert_plain_labels(
        recipe_of("1c"), (160, 160), np.hstack([corners, corners + rng.integers(1, 30, (2000, 2))])
    )


@pytest.mark.parametrize(("recipe", "has_positive"), [("paper", True), ("1x", False)])
def test_only_the_papers_rule_gives_a_tiny_object_an_anchor(recipe, has_positive):
    matches = assert_plain_labels(
        recipe_of("1c", profile="full", recipe=recipe), (96, 96), [(40, 40, 52, 52)]
    )
    assert bool(len(matches.positives)) == has_positive


def test_an_object_that_no_anchor_touches_claims_none():
    matches = assert_plain_labels(recipe_of("1c"), (64, 64), [(900, 900, 910, 910)])
    assert not matches.not_negative.any()


@pytest.mark.parametrize(
    ("row", "count"),
    [
        ("1a", 47_250),
        ("1b", 12_000),
        ("1c", 199_974),
        ("1d", 199_974),
        ("1e", 199_974),
        ("1f", 750_000),
    ],
)
def test_anchor_counts_at_800_by_1000(row, count):
    assert len(AnchorGrid(recipe_of(row, profile="full"), (800, 1000)).all_boxes()) == count


def test_the_first_cells_anchors():
    expected = [
        (-20.627, -9.314, 24.627, 13.314),
        (-14, -14, 18, 18),
        (-9.314, -20.627, 13.314, 24.627),
    ]
    np.testing.assert_allclose(
        cell_anchors(recipe_of("1c", profile="full"), 2), expected, atol=1e-3
    )


@pytest.mark.parametrize(("objects", "size"), [(0, 96), (1, 96), (300, 96), (3, 16)])
def test_samples_keep_their_quotas_and_labels(objects, size):
    recipe = recipe_of("1c")
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, size - 10, (objects, 2))
    matches = assert_plain_labels(recipe, (size, size), np.hstack([corners, corners + 10]))

    anchors, targets = sample_anchors(matches, recipe.rpn, rng)

    positives = min(128, len(matches.positives))
    assert (targets >= 0).sum() == positives
    assert len(set(anchors)) == len(anchors) == min(256, positives + (~matches.not_negative).sum())
    assert not matches.not_negative[anchors[targets < 0]].any()
    object_of = dict(zip(matches.positives, matches.objects, strict=True))
    assert [object_of[anchor] for anchor in anchors[:positives]] == targets[:positives].tolist()


def test_every_negative_is_as_likely_to_be_drawn():
    recipe = recipe_of("1c", "rpn.samples=64")
    rng = np.random.default_rng(0)
    matches = assert_plain_labels(recipe, (32, 32), [(4, 4, 20, 20)])
    drawn = np.concatenate([sample_anchors(matches, recipe.rpn, rng)[0] for _ in range(3000)])
    counts = np.bincount(drawn)[~matches.not_negative]
    assert np.abs(counts - counts.mean()).max() < 5 * np.sqrt(counts.mean())
