"""Named sets against the libraries that they are named for, and coverage against brute force."""

from baselines.mmdetection import operators  # noqa: F401  # isort: skip

import math
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import coco_file, recipe_of, write_dataset, write_json
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.models.task_modules import AnchorGenerator, MaxIoUAssigner
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from torchvision.models.detection.anchor_utils import AnchorGenerator as TorchvisionAnchors
from torchvision.models.detection.image_list import ImageList

from repro.backend.card import load_card
from repro.data.coco import read_annotations
from repro.data.geometry import place_boxes, resized
from repro.harness.parity import check_parity
from repro.metrics.coverage import cover, grid_for, place_objects
from repro.model.anchors import AnchorGrid
from repro.settings.catalog import Catalog, named_anchor_sets
from repro.settings.request import Request

init_default_scope("mmdet")


def recipe_with(name, profile="full", recipe="paper"):
    return Catalog.load(recipe, profile, anchors=name).recipe("1c")


def test_the_nine_boxes_of_faster_r_cnn(command, tmp_path):
    assert command("anchors show faster-rcnn-9 --json").json == [
        *([-84, -40, 99, 55], [-176, -88, 191, 103], [-360, -184, 375, 199]),
        *([-56, -56, 71, 71], [-120, -120, 135, 135], [-248, -248, 263, 263]),
        *([-36, -80, 51, 95], [-80, -168, 95, 183], [-168, -344, 183, 359]),
    ]
    assert (tmp_path / "outputs/anchors/faster-rcnn-9.png").exists()


def test_detectrons_rounded_shapes():
    boxes = AnchorGrid(recipe_with("detectron"), (1, 1)).first_cell[:, [0, 2]]
    assert (boxes[..., 2:] - boxes[..., :2]).tolist() == [
        [[48, 24], [24, 48]],
        [[88, 48], [48, 96]],
        [[184, 96], [88, 176]],
        [[360, 176], [184, 368]],
        [[728, 368], [360, 720]],
    ]


@pytest.mark.parametrize("size", [(800, 1344), (1216, 800), (96, 160)])
def test_the_libraries_sets_are_what_they_generate(size):
    strides = [4, 8, 16, 32, 64]
    map_sizes = [[math.ceil(side / stride) for side in size] for stride in strides]
    theirs = AnchorGenerator(strides, [0.5, 1, 2], [8]).grid_priors(map_sizes, device="cpu")
    ours = AnchorGrid(recipe_with("mmdetection"), size).all_boxes()
    np.testing.assert_array_equal(ours, torch.cat(theirs))

    generator = TorchvisionAnchors([(8 * stride,) for stride in strides], [(0.5, 1, 2)] * 5)
    maps = [torch.zeros(1, 1, *map_size) for map_size in map_sizes]
    [theirs] = generator(ImageList(torch.zeros(1, 3, *size), [size]), maps)
    np.testing.assert_array_equal(AnchorGrid(recipe_with("torchvision"), size).all_boxes(), theirs)


corner = st.integers(-10, 120)
length = st.one_of(st.integers(0, 90), st.floats(0, 90))
box = st.tuples(corner, corner, length, length)
image = st.tuples(
    st.sampled_from([40, 100, 101]), st.sampled_from([70, 100, 130]), st.lists(box, max_size=6)
)


@settings(max_examples=120)
@given(
    st.sampled_from(list(named_anchor_sets())),
    st.sampled_from(["paper", "1x"]),
    st.lists(image, max_size=4),
)
def test_coverage_equals_brute_force(tmp_path_factory, name, base, images):
    content = coco_file([(100, 100, [(9, 9, 40, 50)]), *images])
    split = read_annotations(write_json(tmp_path_factory.mktemp("a") / "a.json", content))
    recipe = recipe_with(name, "smoke", base)
    rpn = recipe.rpn
    coverage = cover(place_objects(split, recipe.input), recipe)

    assigner = MaxIoUAssigner(rpn.positive_iou, rpn.negative_iou, max(rpn.best_anchor_floor, 1e-30))
    best_iou = []
    positives = []
    by_level = np.zeros((3, len(rpn.levels)))  # anchors, crossing ones and positives
    for index, original in enumerate(split.sizes.tolist()):
        size = resized(original, recipe.input)
        grid = grid_for(size, recipe)
        boxes = torch.from_numpy(place_boxes(split.objects(index)[0], original, size, flip=False))
        anchors = torch.from_numpy(grid.all_boxes())
        objects = InstanceData(bboxes=boxes, labels=torch.zeros(len(boxes), dtype=torch.long))
        assigned = assigner.assign(InstanceData(priors=anchors), objects).gt_inds
        best_iou += assigner.iou_calculator(boxes, anchors).amax(dim=1).tolist()
        positives += assigned.clamp(min=0).bincount(minlength=len(boxes) + 1)[1:].tolist()
        crossing = ((anchors[:, :2] < 0) | (anchors[:, 2:] > torch.tensor(size[::-1]))).any(dim=1)
        by_level += np.add.reduceat(
            np.array([np.ones(len(grid)), crossing, assigned > 0]), grid.starts[:-1], axis=1
        )
    assert coverage.best_iou.tolist() == best_iou
    assert coverage.positives.tolist() == positives
    np.testing.assert_array_equal(coverage[3:], by_level)


def test_compare_on_objects_whose_answer_is_known(command, tmp_path):
    """One is an anchor exactly, one lies inside an anchor at IoU 0.25, and one is empty."""
    content = coco_file([(800, 800, [(86, 86, 32, 32), (302, 302, 16, 16, 2), (5, 5, 0, 9)])])
    result = command(
        "anchors compare --sets fpn,c5-15 --json --annotations",
        write_json(tmp_path / "a.json", content),
    )
    [fpn, c5] = result.json
    expected = {
        "objects": 2,
        "mean_best_iou": 0.625,
        "covered_50": 50,
        "covered_70": 50,
        "best_anchor_only": 50,
        "no_positive": 0,
    }
    assert {key: fpn[key] for key in expected} == pytest.approx(expected)
    assert fpn["anchors_per_image"] == 159_882
    assert (c5["anchor_set"], c5["anchors_per_image"]) == ("c5-15", 9375)
    assert fpn["by_class"]["dog"]["mean_best_iou"] == pytest.approx(0.25)
    assert fpn["by_size"]["large"]["covered_50"] is None
    assert len(list(tmp_path.glob("outputs/anchors/anchors-*.p*"))) == 8


@pytest.mark.parametrize("name", named_anchor_sets())
def test_every_set_trains_and_equals_mmdetection_where_that_has_it(name, command):
    assert command("train --profile smoke --row 1c --json --anchors", name).json["AR1000"] > 0
    [result] = check_parity(Request(profile="smoke", anchors=name), ["1c"])
    assert result.first_failure is None
    assert bool(result.skipped) == (name in ("faster-rcnn-9", "detectron", "torchvision"))


def test_search_finds_planted_shapes_for_both_implementations(command, tmp_path):
    rng = np.random.default_rng(0)
    images = [
        (800, 800, [(*rng.uniform(50, 400, 2), side, 4 * side) for side in (12, 24, 48)])
        for _ in range(30)
    ]
    file = write_json(tmp_path / "a.json", coco_file(images))
    before, after = command(
        "anchors search --profile full --no-plots --json --out found --budget 60000 --annotations",
        file,
    ).json
    assert before["objects"] == 27
    assert after["anchors_per_image"] == before["anchors_per_image"] / 3
    assert after["mean_best_iou"] > 0.8 > 0.65 > before["mean_best_iou"]
    assert recipe_with("found/searched.yaml").anchors.ratios[0] == pytest.approx(4, rel=0.2)

    result = command(
        "anchors compare --sets fpn,found/searched.yaml --train --impl repro,mmdet --seeds 2",
        "--profile smoke --no-plots --data",
        write_dataset(tmp_path / "data"),
    )
    assert result.status == 0
    assert result.out.count(" mmdet ") == 2
    assert "AR1000 less" in result.out
    assert recipe_of("1c").anchors != recipe_with("found/searched.yaml").anchors


@pytest.mark.parametrize("start", ["fpn", "c4-15"])
def test_the_command_that_search_prints_trains_the_anchors_that_it_found(start, command, tmp_path):
    data = write_dataset(tmp_path / "my data")
    small = "--set backbone.weights=random --set backbone.width=8 --set train.steps=0"
    result = command("anchors search --no-plots --json --start", start, small, "--data", data)
    [line] = [line for line in result.err.splitlines() if "fpn-repro train" in line]
    words = shlex.split(line.partition("fpn-repro")[2])

    trained = command(*map(Path, words), "--json").json  # a path is not split at its spaces

    recipe = load_card(tmp_path / trained["weights"]).recipe
    held_out = place_objects(read_annotations(data), recipe.input)
    assert cover(held_out, recipe).best_iou.mean() == pytest.approx(result.json[1]["mean_best_iou"])


@pytest.mark.parametrize(("searched_at", "used_at"), [("quick", "full"), ("full", "quick")])
def test_searched_anchors_fit_at_another_profile(searched_at, used_at, command, tmp_path):
    rng = np.random.default_rng(0)
    images = [(800, 800, [(*rng.uniform(50, 400, 2), 120, 240)]) for _ in range(10)]
    file = write_json(tmp_path / "a.json", coco_file(images))
    flags = "--no-plots --json --annotations", file, "--profile"
    _, searched = command("anchors search", *flags, searched_at).json
    [used] = command("anchors compare --sets outputs/anchors/searched.yaml", *flags, used_at).json
    assert min(searched["mean_best_iou"], used["mean_best_iou"]) > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show fnp", "Did you mean 'fpn'"),
        ("compare --annotations no.json", "no file no.json"),
        ("compare --sets no.yaml", "Cannot read no.yaml"),
        ("search --budget 9", "Raise --budget"),
    ],
)
def test_mistakes_are_named(arguments, message, command):
    result = command("anchors", arguments)
    assert result.status == 2
    assert message in result.err
