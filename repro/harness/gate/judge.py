"""Two measurements in, verdicts out."""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from repro.data.split import Split
from repro.errors import InputError, listing
from repro.harness.gate.reference import Measurement, Reference, Scored
from repro.metrics.by_image import weighted_precision, weighted_recall
from repro.metrics.significance import paired_change, resampled_change
from repro.report.gate import PARTS, Check

_RESAMPLES = 400
_RESAMPLES_AT_ONCE = 50  # bounds memory
_FIXED = {"rpn": ("AR100", "AR1000"), "detector": ("AP", "AP50", "AP75")}
_HEADLINE = {"rpn": "AR1000", "detector": "AP"}
_UNDEFINED = "The score is missing, undefined or not finite."


def refuse_other_setup(
    old: Reference, data: str, fingerprint: str, recipe: dict[str, dict[str, object]]
) -> None:
    if fingerprint != old.data_fingerprint:
        raise InputError(
            f"The data is not the reference's: {data} has the fingerprint {fingerprint}, and {old.data} had "
            f"{old.data_fingerprint}. Use the same data, or record a new reference."
        )
    changed = [
        f"{section}.{key} is {recipe[section].get(key)} and was {value}"
        for section, settings in old.recipe.items()
        if isinstance(settings, dict)
        for key, value in settings.items()
        if recipe[section].get(key) != value
    ]
    if changed:
        raise InputError(
            f"The recipe is not the reference's: {listing(changed)}. Undo that, or record a new reference."
        )


def fixed_weights(old: Reference, new: Scored, band: float) -> Iterator[Check]:
    """Either way: with the same weights, a gain is as sure a sign of a changed function as a loss."""
    for part in _parts(old):
        for metric in _FIXED[part]:
            before, after = (_value(one, part, metric) for one in (old.fixed, new))
            check = Check("fixed weights", PARTS[part], metric, before, after, "fail", _UNDEFINED)
            if before is not None and after is not None:
                verdict = "pass" if abs(after - before) <= band else "fail"
                check = check._replace(verdict=verdict, remark=f"band ±{band:g}")  # type: ignore[arg-type]
            yield check


def short_training(old: Reference, new: list[Scored], margin: float) -> Iterator[Check]:
    for part in _parts(old):
        metric = _HEADLINE[part]
        values = [
            [_value(seed, part, metric) for seed in seeds[: len(new)]] for seeds in (old.seeds, new)
        ]
        before, after = ([one for one in side if one is not None] for side in values)
        if not len(before) == len(after) == len(new):
            yield Check("short training", PARTS[part], metric, None, None, "fail", _UNDEFINED)
            continue
        change = paired_change(before, after, margin)
        check = Check(
            "short training",
            PARTS[part],
            metric,
            fmean(before),
            fmean(after),
            change.verdict(margin),
        )
        remark = f"{len(new)} seeds, margin {margin:g}"
        if check.verdict == "inconclusive":
            more = change.more_seeds
            remark += (
                f"; about {more} more seeds would settle it"
                if more
                else "; too near the margin for more seeds to help"
            )
        yield _unless_too_low(check._replace(remark=remark, change=change), margin)


def result_files(truth: Split, old: Measurement, new: Measurement, margin: float) -> Check:
    part = "rpn" if old.reference.task == "rpn" else "detector"
    before, after = (_value(one.reference.fixed, part, _HEADLINE[part]) for one in (old, new))
    check = Check(
        "result file",
        "proposals" if part == "rpn" else "detections",
        _HEADLINE[part],
        before,
        after,
        "fail",
    )
    if before is None or after is None:
        return check._replace(remark=_UNDEFINED)
    if not len(new.boxes.scores):
        return check._replace(remark="The result file is empty.")
    weighted, rng = (
        weighted_recall if part == "rpn" else weighted_precision,
        np.random.default_rng(0),
    )
    of_old, of_new, images = weighted(truth, old.boxes), weighted(truth, new.boxes), len(truth)
    draws = (rng.integers(images, size=images) for _ in range(_RESAMPLES))
    counts = np.array([np.bincount(drawn, minlength=images) for drawn in draws], dtype=np.int32)
    changes = [
        of_new(some) - of_old(some) for some in np.split(counts, _RESAMPLES // _RESAMPLES_AT_ONCE)
    ]
    change = resampled_change(after - before, np.concatenate(changes).tolist())
    remark = f"{_RESAMPLES} paired resamples of {images} images, margin {margin:g}"
    return _unless_too_low(
        check._replace(verdict=change.verdict(margin), remark=remark, change=change), margin
    )


def _unless_too_low(check: Check, margin: float) -> Check:
    if check.before is not None and check.before <= margin:
        return check._replace(
            verdict="not judged", remark=f"The reference is too low to drop by {margin:g}."
        )
    return check


def _parts(reference: Reference) -> list[str]:
    return ["rpn", "detector"] if reference.task == "faster" else ["rpn"]


def _value(scored: Scored, part: str, metric: str) -> float | None:
    value = getattr(scored, part).get(metric)
    return value if value is not None and math.isfinite(value) else None
