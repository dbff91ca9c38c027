"""Two measurements in, verdicts out."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from repro.data.split import Detections, Split
from repro.errors import InputError, listing
from repro.harness.gate.reference import Part, Reference, Scored
from repro.harness.gate.settings import flat_settings
from repro.metrics.breakdown import RESAMPLES, paired_resamples, resampled_scores
from repro.metrics.lost_classes import LOST_SHARE, lost_classes
from repro.metrics.matches import match_boxes
from repro.metrics.significance import paired_change
from repro.report.gate import Check
from repro.settings.recipe import CODE_SETTINGS

FIXED = "fixed weights"
TRAINING = "short training"
RESULTS = "result file"
IMAGENET = "ImageNet weights"
LEAST_SCORE = 0.1  # the usual band: a lower score cannot fall out of it

_FIXED_METRICS: dict[Part, tuple[str, ...]] = {
    "rpn": ("AR100", "AR1000"),
    "detector": ("AP", "AP50", "AP75"),
    "other_pooling": ("AP", "AP50", "AP75"),
}
_HEADLINES: dict[Part, str] = {"rpn": "AR1000", "detector": "AP"}
_UNDEFINED = "The score is missing, undefined or not finite."


def part_titles(reference: Reference) -> dict[Part, str]:
    """Of the parts that a reference has scores for."""
    if reference.kind == "results":
        return {"rpn": "proposals"} if reference.task == "rpn" else {"detector": "detections"}
    titles: dict[Part, str] = {"rpn": "RPN"}
    if reference.task == "faster":
        titles["detector"] = "detector"
    if reference.fixed.other_pooling:
        uses_max = reference.recipe["roi"]["pooling"] == "max"
        titles["other_pooling"] = "with RoIAlign" if uses_max else "with RoIPool"
    return titles


def refuse_other_data(old: Reference, data: str, fingerprint: str) -> None:
    if fingerprint != old.data_fingerprint:
        raise InputError(
            f"The data is not the reference's: {data} has the fingerprint {fingerprint}, and "
            f"{old.data} had {old.data_fingerprint}. Use the same data, or record a new reference."
        )


def refuse_other_recipe(old: Reference, recipe: dict[str, Any]) -> None:
    now = flat_settings(recipe)
    changed = [
        f"{name} is {now.get(name)} and was {value}"
        for name, value in flat_settings(old.recipe).items()
        if _portable(name, now.get(name)) != _portable(name, value)
    ]
    if changed:
        raise InputError(
            f"The recipe is not the reference's: {listing(changed)}. Undo that, or record a new "
            "reference."
        )


def _portable(name: str, value: Any) -> Any:
    """The user's files may lie elsewhere in another checkout."""
    return Path(value).name if value and name in (*CODE_SETTINGS, "train.fine_tune") else value


def refuse_useless(reference: Reference) -> None:
    """A reference must have something to lose."""
    part = next(iter(part_titles(reference)))
    metric = _HEADLINES[part]
    score = _value(reference.fixed, part, metric)
    if score is None:
        raise InputError(f"{reference.data} has no object to score, so no check could ever pass.")
    if score <= LEAST_SCORE:
        remedy = "Record better results." if reference.kind == "results" else "Train for longer."
        raise InputError(
            f"{metric} is {score:.2f} on {reference.data}. That leaves nothing to lose, so no "
            f"check could ever fail. {remedy}"
        )


def fixed_weights(old: Reference, new: Scored, band: float) -> Iterator[Check]:
    """With the same weights, a gain is as sure a sign of a changed function as a loss."""
    for part, title in part_titles(old).items():
        for metric in _FIXED_METRICS[part]:
            before = _value(old.fixed, part, metric)
            after = _value(new, part, metric)
            if before is None or after is None:
                yield Check(FIXED, title, metric, before, after, "fail", _UNDEFINED)
                continue
            check = Check(FIXED, title, metric, before, after, "fail", f"band ±{band:g}")
            if abs(after - before) <= band:
                check = _unless_too_low(check._replace(verdict="pass"), min(band, LEAST_SCORE))
            yield check


def fixed_classes(old: Scored, new: Scored, band: float) -> Iterator[Check]:
    """The classes that lost much of their AP. The same weights leave no chance to blame."""
    for name, before in old.per_class.items():
        after = new.per_class.get(name) or 0.0
        if before and before - after > max(band, LOST_SHARE * before):
            remark = f"A class may not lose {LOST_SHARE:.0%} of its AP."
            yield Check(FIXED, f"class {name}", "AP", before, after, "fail", remark)


def imagenet_loading(loaded: dict[str, bool]) -> Iterator[Check]:
    """Its score is the percentage of the tensors that were `loaded`."""
    if missed := [name for name, is_loaded in loaded.items() if not is_loaded]:
        remark = f"Training does not start from the {IMAGENET} in {listing(missed, 3)}."
        yield Check(FIXED, IMAGENET, "", 100, 100 * fmean(loaded.values()), "fail", remark)


def short_training(old: Reference, new: list[Scored], margin: float) -> Iterator[Check]:
    for part, title in part_titles(old).items():
        if part not in _HEADLINES:
            continue
        metric = _HEADLINES[part]
        before = _defined_values(old.seeds[: len(new)], part, metric)
        after = _defined_values(new, part, metric)
        if not len(before) == len(after) == len(new):
            yield Check(TRAINING, title, metric, None, None, "fail", _UNDEFINED)
            continue
        change = paired_change(before, after, margin)
        verdict = change.verdict(margin)
        remark = f"{len(new)} seeds, margin {margin:g}"
        if verdict == "inconclusive" and change.more_seeds:
            remark += f"; about {change.more_seeds} more seeds would settle it"
        elif verdict == "inconclusive":
            remark += "; too near the margin for more seeds to help"
        check = Check(TRAINING, title, metric, fmean(before), fmean(after), verdict, remark, change)
        yield _unless_too_low(check, margin)


def result_files(
    old: Reference, truth: Split, boxes: tuple[Detections, Detections], margin: float
) -> Iterator[Check]:
    """The overall score and, unless that fails, any class that is lost in it."""
    [(part, title)] = part_titles(old).items()
    metric = _HEADLINES[part]
    proposals = part == "rpn"
    matches = (match_boxes(truth, found, proposals=proposals) for found in boxes)
    before, after = resampled_scores(truth, *matches)
    scores = float(before.overall[0]), float(after.overall[0])
    if not len(boxes[1].scores):
        yield Check(RESULTS, title, metric, *scores, "fail", "The result file is empty.")
        return

    change = paired_resamples(before.overall, after.overall)
    remark = f"{RESAMPLES} paired resamples of {len(truth)} images, margin {margin:g}"
    check = Check(RESULTS, title, metric, *scores, change.verdict(margin), remark, change)
    check = _unless_too_low(check, margin)
    yield check
    if check.verdict != "fail":
        by_class = before.by_class, after.by_class
        for lost in lost_classes(truth, boxes, by_class, proposals=proposals):
            remark = f"{lost.name} lost {1 - lost.after / lost.before:.0%}. {lost.evidence}."
            yield Check(
                RESULTS, f"class {lost.name}", metric, lost.before, lost.after, "fail", remark
            )


def _unless_too_low(check: Check, drop: float) -> Check:
    if check.before is not None and check.before <= drop:
        remark = f"A score too low to drop by {drop:g} is not judged."
        return check._replace(verdict="not judged", remark=remark)
    return check


def _defined_values(runs: list[Scored], part: Part, metric: str) -> list[float]:
    values = (_value(scored, part, metric) for scored in runs)
    return [value for value in values if value is not None]


def _value(scored: Scored, part: Part, metric: str) -> float | None:
    value = getattr(scored, part).get(metric)
    return value if value is not None and math.isfinite(value) else None
