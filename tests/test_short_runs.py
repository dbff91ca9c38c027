"""What makes short runs cheap and telling: geometry, cached features, curves and ladders."""

import csv
from pathlib import Path

import pytest
import torch
from helpers import recipe_of, stop_after, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from repro.backend.run_files import VALIDATION
from repro.backend.step_log import StepLog
from repro.data.coco import read_annotations
from repro.harness.parity import check_parity
from repro.kernels.ranking import best_first
from repro.metrics.coverage import cover, place_objects
from repro.runs import planner
from repro.runs.curve_plan import CurvePlan, plan_curve
from repro.runs.feature_folder import FeatureFolder
from repro.runs.record import read_log
from repro.settings.request import Request

TRAIN = "train --data data --profile smoke --recipe paper --json"


@pytest.fixture
def data(command, tmp_path):
    return write_dataset(tmp_path / "data")


def assert_same_weights(first, second):
    torch.testing.assert_close(
        load_file(first["weights"]), load_file(second["weights"]), rtol=0, atol=0
    )


def geometry(split, row, profile):
    recipe = recipe_of(row, profile=profile)
    coverage = cover(place_objects(split, recipe.input), recipe)
    return 100 * (coverage.best_iou >= 0.7).mean(), coverage.positives.mean()


@pytest.mark.parametrize("row", ["1a", "1b", "1c", "1f"])
def test_the_short_profiles_keep_the_geometry_that_the_manual_states(row, real_data):
    split = read_annotations(real_data / "coco-val2017-boxes/instances_val2017_intboxes.json")
    full, quick, small = (geometry(split, row, name) for name in ("full", "quick", "small"))
    assert abs(quick[0] - full[0]) < 3
    assert full[1] / 2 < quick[1] < 2 * full[1]
    assert small[1] < full[1] / 2  # so the test can tell
    sizes = {"short_side", "long_side", "object_scale"}
    inputs = [
        recipe_of(row, profile=name).input.model_dump(include=sizes) for name in ("demo", "quick")
    ]
    assert inputs[0] == inputs[1]
    line = " | ".join(f"{share:.1f}, {count:.1f}" for share, count in (full, quick, small))
    assert line in (Path(__file__).parent.parent / "docs/recipes.md").read_text()


@pytest.mark.parametrize("impl", ["repro", "mmdet"])
def test_validation_during_training_changes_no_weight(impl, data, command, monkeypatch):
    flags = f"{TRAIN} --row joint --impl {impl} --set train.steps=4"
    monkeypatch.setattr(planner, "plan_curve", lambda *_: CurvePlan([], []))
    without = command(flags, "--out without").json
    monkeypatch.setattr(planner, "plan_curve", lambda *_: CurvePlan([0, 1, 2], [0, 1, 2]))
    stop_after(1, monkeypatch)  # just before a validation
    assert command(flags).status == 130
    validated = command(flags).json
    assert_same_weights(validated, without)
    curve = read_log(Path(validated["weights"]).parent, VALIDATION)
    assert [line["step"] for line in curve] == [0, 1, 2, 4]
    assert curve[-1]["AP"] == pytest.approx(validated["AP"], abs=1e-3)


@given(st.integers(0, 100_000), st.integers(1, 5000), st.booleans())
def test_a_curve_starts_at_step_0_and_stays_within_its_share(steps, val_images, frozen):
    recipe = recipe_of("1c").with_training(steps=steps, frozen_trunk=frozen)
    curve = plan_curve(recipe, val_images)
    assert curve.steps[0] == 0
    assert len(set(curve.images)) == len(curve.images) > 0
    assert len(curve.steps) * len(curve.images) <= max(4, 0.1 * (2 * steps + val_images))


@pytest.mark.parametrize(("impl", "row"), [("repro", "1c"), ("repro", "1a"), ("mmdet", "1c")])
def test_cached_features_change_no_weight(impl, row, data, command, monkeypatch):
    flags = f"{TRAIN} --row {row} --impl {impl} --set backbone.frozen=true --set train.batch=1"
    flags += " --set train.images_per_loss=1 --set train.steps=8"
    with monkeypatch.context() as patch:
        patch.setattr(FeatureFolder, "serves", lambda *_: False)
        uncached = command(flags, "--out uncached").json
    filling = command(flags, "--feature-cache kept --out filling")
    assert "features will take about" in filling.err
    stored = sorted(Path("kept").iterdir())
    reading = command(flags, "--feature-cache kept --out reading").json
    assert sorted(Path("kept").iterdir()) == stored != []
    for cached in (filling.json, reading):
        assert_same_weights(cached, uncached)
        assert cached["AR100"] == uncached["AR100"]

    command(flags, "--feature-cache kept --seed 1")  # other random weights
    assert len(list(Path("kept").iterdir())) > len(stored)


def test_the_stages_of_a_row_share_their_features(data, command):
    flags = f"{TRAIN} --set backbone.frozen=true --feature-cache kept --row"
    assert command(flags, "5b").status == 0
    assert len({file.name.partition("-")[0] for file in Path("kept").iterdir()}) == 1


def test_the_cache_keeps_to_its_bound_and_is_removed_unless_named(data, command):
    flags = f"{TRAIN} --row 1c --set backbone.frozen=true"
    command(flags, "--feature-cache kept --feature-cache-gb 0.0001 --out bounded")
    assert 0 < sum(file.stat().st_size for file in Path("kept").iterdir()) <= 100_000
    assert command(flags, "--out usual").status == 0
    assert not list(Path("usual").rglob("*-C2.safetensors"))


def test_a_ladder_reuses_shorter_rungs_and_gives_the_weights_of_plain_runs(
    data, command, no_plots, monkeypatch
):
    settings = "--data data --profile smoke --set train.optimiser=adamw"
    plain = command(f"train --recipe paper --row 1c --json {settings} --set train.steps=12").json
    done, step_done = [], StepLog.step_done
    monkeypatch.setattr(
        StepLog,
        "step_done",
        lambda log, step, *rest: done.append(step) or step_done(log, step, *rest),
    )
    flags = f"ladder rpn {settings} --steps 12,4 --rows a,c --seeds 1 --impl repro --out out"
    assert command(flags).status == 0
    assert done == [*range(4)] * 2 + [*range(3, 12)] * 2
    [longer] = Path("out/steps-12/runs").glob("1c-*")
    assert_same_weights({"weights": longer / "weights.safetensors"}, plain)
    assert [line["step"] for line in read_log(longer)] == [*range(1, 13)]
    with Path("out/table1-ladder.csv").open() as file:
        assert len(list(csv.DictReader(file))) >= 2
    assert "--steps takes" in command("ladder rpn --steps 10,0").err


def test_adamw_and_clipping_are_the_same_in_mmdetection(launched):
    settings = ["train.optimiser=adamw", "train.clip_norm=0.01", "backbone.frozen=true"]
    [result] = check_parity(Request(profile="smoke", overrides=settings), ["joint"])
    assert "weights" in {stage for stage, *_ in result.differences}
    assert result.first_failure is None


def test_a_schedule_in_epochs_is_the_run_of_as_many_steps(data, command):
    in_epochs = command(TRAIN, "--row 1c --set train.epochs=5").json  # of 2 images, 2 a step
    assert in_epochs["weights"] == command(TRAIN, "--row 1c --set train.steps=5").json["weights"]


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 200))
def test_the_best_scores_are_those_of_a_stable_sort(seed, count, size):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(0, 30, (2, size), generator=generator).float()
    scores[1, seed % size] = torch.nan
    assert best_first(scores, count).equal(scores.argsort(descending=True, stable=True)[:, :count])
