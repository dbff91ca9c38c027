"""Our whole computation against MMDetection's, stage by stage."""

import pytest
import torch
from helpers import TABLE_1, recipe_of, write_dataset

from repro.engine import anchor_samples, loader
from repro.harness.parity import check_parity
from repro.metrics.stages import BOX_SETS, compare
from repro.model import anchors, roi_head, rpn
from repro.model.roi_pooling import RoiPooling
from repro.settings.request import Request

TRUNK = {"image", "C2", "C3", "C4", "gradients", "weights"}
RPN = {"anchors", "labels", "targets", "RPN losses"}
ROI = {
    "training proposals",
    "RoI labels",
    "RoI targets",
    "RoI levels",
    "pooled features",
    "RoI losses",
    "detections",
}
DETECTORS = ["2a", "2b", "2c", "2d", "2e", "2f", "5b", "5c"]


def differences(row, *overrides, **request):
    [result] = check_parity(Request(overrides=overrides, **{"profile": "smoke"} | request), [row])
    return result


@pytest.mark.parametrize("recipe", ["paper", "1x"])
@pytest.mark.parametrize("row", [*TABLE_1, *DETECTORS, "5b-rpn", "p2-p5", "joint"])
def test_every_stage_agrees(row, recipe, launched):
    result = differences(row, recipe=recipe)

    assert result.first_failure is None
    stages = {"faster": RPN | ROI, "fast": ROI, "rpn": RPN | {"proposals", "training proposals"}}[
        recipe_of(row).task
    ]
    assert {difference.stage for difference in result.differences} >= TRUNK | stages


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ("joint", ["backbone.depth=50", "backbone.style=msra", "train.rate=1e-8"]),
        ("2a", ["backbone.depth=50", "backbone.style=msra", "train.rate=1e-8"]),
        ("1c", ["anchors.sizes=[24, 50, 128, 200, 600]", "anchors.ratios=[0.4, 1.5]"]),
        ("1c", ["train.batch=6", "train.warmup_steps=3", "train.decay_at=[]", "rpn.samples=16"]),
        ("2c", ["roi.levels=[3, 4]"]),
        ("joint", ["train.images_per_loss=1", "backbone.train_norms=true"]),
    ],
)
def test_other_settings_are_translated_too(row, settings, launched):
    assert differences(row, *settings).first_failure is None


@pytest.mark.parametrize("row", ["1c", "joint"])
def test_an_image_with_no_positive_anchor(row, launched, tmp_path):
    """With a floor of 0.99 nothing is claimed, and no anchor reaches that either."""
    settings = "rpn.best_anchor_floor=0.99", "rpn.positive_iou=0.99"
    assert differences(row, *settings, data=write_dataset(tmp_path)).first_failure is None


@pytest.mark.parametrize(
    ("row", "recipe"), [("1c", "paper"), pytest.param("joint", "1x", marks=pytest.mark.slow)]
)
def test_real_images_and_imagenet_weights(row, recipe, launched, real_data):
    assert (
        differences(
            row, recipe=recipe, profile="tiny", data=real_data / "coco-sample"
        ).first_failure
        is None
    )


@pytest.mark.parametrize("row", TABLE_1)
def test_the_32_bit_kernels_that_training_uses_agree_too(row, launched):
    [result] = check_parity(Request(profile="smoke"), [row], precision="fp32")
    # Near ties rank differently in 32 bits, and an update is lost in the rounding of its weight.
    checked = [
        difference
        for difference in result.differences
        if difference.stage not in {*BOX_SETS, "weights"}
    ]
    assert {spec.precision for spec in launched} == {"fp32"}
    assert [difference for difference in checked if not difference.passed] == []


def shift_anchors(monkeypatch):
    original = anchors.cell_anchors
    monkeypatch.setattr(anchors, "cell_anchors", lambda *arguments: original(*arguments) + 0.5)


def round_levels_up(monkeypatch):
    original = RoiPooling.levels
    monkeypatch.setattr(
        RoiPooling, "levels", lambda *arguments: (original(*arguments) + 1).clamp(max=5)
    )


def divide_rpn_loss_by_positives(monkeypatch):
    original = loader.collate

    def faulty(*arguments):
        samples = original(*arguments)
        return samples._replace(weights=(samples.weights > 0) / samples.positive.sum())

    monkeypatch.setattr(loader, "collate", faulty)


def halve_roi_loss(monkeypatch):
    original = roi_head.RoiHead.losses
    monkeypatch.setattr(
        roi_head.RoiHead, "losses", lambda *given: {k: v / 2 for k, v in original(*given).items()}
    )


def leave_boxes_unflipped(monkeypatch):
    original = loader.place_boxes
    monkeypatch.setattr(loader, "place_boxes", lambda *arguments: original(*arguments[:3], False))


def sample_too_few(monkeypatch):
    original = anchor_samples.sample_anchors
    monkeypatch.setattr(
        anchor_samples,
        "sample_anchors",
        lambda *given: tuple(column[:200] for column in original(*given)),
    )


def skip_warm_up(monkeypatch):
    monkeypatch.setattr(type(recipe_of("1c").train), "rate_at", lambda settings, _: settings.rate)


@pytest.mark.parametrize(
    ("plant", "stage"),
    [
        (shift_anchors, "anchors"),
        (round_levels_up, "RoI levels"),
        (divide_rpn_loss_by_positives, "RPN losses"),
        (halve_roi_loss, "RoI losses"),
        (leave_boxes_unflipped, "labels"),
        (sample_too_few, "RPN losses"),
        (skip_warm_up, "weights"),
    ],
)
def test_a_planted_fault_is_named_by_its_stage(plant, stage, command, monkeypatch):
    plant(monkeypatch)
    result = command("parity --profile smoke --rows joint")
    rpn._anchors.cache_clear()
    assert result.status == 1
    assert f"First difference: {stage}." in result.out


def test_rows_that_mmdetection_cannot_express_say_so(command):
    results = command("parity --profile smoke --rows head-per-level,image-relative,b --json").json
    assert [
        (result["row"], bool(result["skipped"]), bool(result["stages"])) for result in results
    ] == [
        ("head-per-level", True, False),
        ("image-relative", True, False),
        ("1b", False, True),
    ]


@pytest.mark.parametrize(
    "theirs", [{}, {"C2/0": torch.ones(3)}, {"C2/0": torch.tensor([1, torch.nan])}]
)
def test_missing_misshapen_and_undefined_values_never_pass(theirs):
    assert [difference.passed for difference in compare({"C2/0": torch.ones(2)}, theirs)] == [False]


def test_roi_levels_follow_the_paper():
    sides = torch.tensor([8, 105, 112, 210, 224, 420, 448, 1000.0])
    boxes, size = (
        torch.stack([0 * sides, 0 * sides, sides, sides], dim=1)[None],
        torch.tensor([[800, 1333]]),
    )
    assert RoiPooling(recipe_of("2c", profile="full")).levels(boxes, size)[0].tolist() == [
        2,
        2,
        3,
        3,
        4,
        4,
        5,
        5,
    ]
    relative = RoiPooling(recipe_of("image-relative", profile="full")).levels(boxes, size)[0]
    assert relative.tolist() == [2, 3, 3, 4, 4, 5, 5, 5]
