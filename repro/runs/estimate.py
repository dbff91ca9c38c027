"""The time and disk that a run will take, before it has been done."""

import statistics
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from repro.backend.spec import RunSpec
from repro.runs.planner import Planner
from repro.runs.record import read_log
from repro.settings.recipe import Recipe
lazy from repro.model.detector import Detector

# From the hours that the paper reports on its 8 GPUs: 8 for an RPN, and 10 for a Fast R-CNN.
_GPU_SECONDS_PER_IMAGE = {"rpn": 0.36, "fast": 0.225, "faster": 0.36}
_PAPERS_SHORT_SIDE = 800
_RECENT_STEPS = 100
_BYTES_PER_PREDICTION = 52  # an image, a box, a score and a label
_BYTES_PER_STORED_PROPOSAL = 8
_BYTES_PER_LOGGED_STEP = 200


class Time(NamedTuple):
    seconds: float
    basis: str  # as it reads after "about 3 h"


def seconds_per_step(log: Sequence[dict[str, Any]]) -> float:
    """Of late. The median leaves out steps that compiled."""
    return statistics.median(entry["seconds"] for entry in log[-_RECENT_STEPS:])


def time_left(planner: Planner, spec: RunSpec) -> Time:
    """A prediction counts as much as a training image."""
    dataset, train = planner.dataset, spec.recipe.train
    log = read_log(spec.folder)
    steps_left = len(dataset.val) / train.batch
    if spec.action == "propose":
        steps_left += len(dataset.train) / train.batch
    else:
        steps_left += train.steps - len(log)

    if log:
        return Time(steps_left * seconds_per_step(log), "at the pace so far")
    if spec.device == "cpu":
        pace = planner.catalog.profile.seconds_per_step[spec.recipe.task]
        return Time(1 + steps_left * pace, "on two CPU cores")
    area = (spec.recipe.input.short_side / _PAPERS_SHORT_SIDE) ** 2
    pace = _GPU_SECONDS_PER_IMAGE[spec.recipe.task] * area * train.batch / spec.nproc
    return Time(1 + steps_left * pace, "on the paper's GPUs")


def total_time(planner: Planner, specs: Sequence[RunSpec]) -> Time:
    """Of one run after another."""
    times = [time_left(planner, spec) for spec in specs]
    bases = dict.fromkeys(time.basis for time in times)
    return Time(sum(time.seconds for time in times), " or ".join(bases))


def bytes_kept(planner: Planner, spec: RunSpec) -> int:
    """At most what the finished run leaves on disk."""
    dataset, recipe = planner.dataset, spec.recipe
    if spec.action == "propose":
        proposals = len(dataset.train) * recipe.rpn.train_proposals
        proposals += len(dataset.val) * recipe.rpn.test_proposals
        return proposals * _BYTES_PER_STORED_PROPOSAL
    per_image = recipe.roi.detections if recipe.has_roi_head else recipe.rpn.test_proposals
    predictions = per_image * (len(dataset.val) + len(spec.curve_images))
    log_bytes = recipe.train.steps * _BYTES_PER_LOGGED_STEP
    return model_bytes(spec) + predictions * _BYTES_PER_PREDICTION + log_bytes


def model_bytes(spec: RunSpec) -> int:
    return _model_bytes(spec.recipe.model_dump_json(), len(spec.classes))


@cache
def _model_bytes(recipe_json: str, class_count: int) -> int:
    model = Detector(Recipe.model_validate_json(recipe_json), class_count)
    return sum(tensor.nbytes for tensor in model.state_dict().values())
