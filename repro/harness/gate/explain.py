"""What changed between a reference and now, and what moved with it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import numpy as np

from repro.data.images import read_image
from repro.data.split import Split
from repro.errors import InputError, listing
from repro.harness.gate.reference import Measurement, Reference, Scored
from repro.metrics.by_image import image_quality
from repro.report.gate import PARTS, Check
from repro.report.grid import Grid
from repro.report.pictures import side_by_side

_MOST_CLASSES, _MOST_IMAGES = 8, 4


def what_changed(old: Reference, new: Reference) -> Iterator[str]:
    if old.kind == "results":
        yield "Data: the same annotations. Only the result file is new."
        return
    edited = sorted(
        file for file in old.code | new.code if old.code.get(file) != new.code.get(file)
    )
    since = f" since {old.commit}" if old.commit else ""
    yield f"Code: changed{since} in {listing(edited, 8)}." if edited else f"Code: the same{since}."
    yield "Data and recipe: the same."
    before, after = (one.environment | {"precision": str(one.precision)} for one in (old, new))
    moved = [
        f"{key} is {after.get(key)} and was {value}"
        for key, value in before.items()
        if after.get(key) != value
    ]
    yield f"Environment: changed; {'; '.join(moved)}." if moved else "Environment: the same."


def where(checks: list[Check]) -> Iterator[str]:
    failed = [check for check in checks if check.verdict == "fail" and check.part in PARTS.values()]
    if not failed:
        return
    if any(check.part == PARTS["rpn"] for check in failed):
        place = "The proposals moved, so look at the input, the trunk or the RPN."
    else:
        place = "The proposals held and the detections moved, so look at the box head or at AP's scorer."
    if failed[0].level == "fixed weights":
        yield f"{place} The weights are the same, so prediction or scoring changed. If that was meant, record again."
    else:
        yield f"{place} The fault lies in training: labels, sampling, losses or the optimiser."


def moved_scores(old: Reference, new: Reference) -> Iterator[Grid]:
    lines = []
    for level, before, after in (
        ("fixed", [old.fixed], [new.fixed]),
        ("trained", old.seeds[: len(new.seeds)], new.seeds),
    ):
        for part, title in PARTS.items():
            for metric in getattr(before[0], part) if after else []:
                numbers = _moved(_mean(before, part, metric), _mean(after, part, metric))
                lines += [
                    [f"{title}, {level}" if old.kind == "model" else title, metric, *numbers]
                ] * bool(numbers)
    note = "s, m and l are small, medium and large objects."
    yield Grid("By size", ["", "score", "reference", "now", "change"], [lines], [note], range(2, 5))
    classes = [
        [name, *_moved(score, new.fixed.per_class.get(name))]
        for name, score in old.fixed.per_class.items()
    ]
    if classes := sorted(
        (one for one in classes if one[1:] and float(one[3])), key=lambda one: -abs(float(one[3]))
    ):
        yield Grid(
            "The classes that moved most",
            ["class", "reference", "now", "change"],
            [classes[:_MOST_CLASSES]],
            (),
            [1, 2, 3],
        )


def moved_images(truth: Split, old: Measurement, new: Measurement, folder: Path) -> Iterator[Grid]:
    proposals = old.reference.task == "rpn"
    before, after = (image_quality(truth, one.boxes, proposals=proposals) for one in (old, new))
    lines = []
    for rank, image in enumerate(
        np.argsort(-abs(after - before), kind="stable")[:_MOST_IMAGES].tolist(), start=1
    ):
        if abs(after[image] - before[image]) >= 0.01:
            pixels = None
            with suppress(OSError, InputError):  # a result file comes without its images
                pixels = read_image(truth.files[image], truth.size_of(image))
            side_by_side(
                folder / f"moved-{rank}.jpg",
                pixels,
                truth,
                image,
                [old.boxes, new.boxes],
                proposals,
            )
            name = Path(truth.files[image]).name or str(truth.image_ids[image])
            lines.append([name, *_moved(before[image], after[image]), f"moved-{rank}.jpg"])
    note = (
        f"The mean over an image's objects of their best box's IoU{'' if proposals else ' times its score'}. "
        "Pictures show the reference on the left and now on the right, with the objects in white."
    )
    if lines:
        yield Grid(
            "The images that moved most",
            ["image", "reference", "now", "change", "picture"],
            [lines],
            [note],
            [1, 2, 3],
        )


def _mean(runs: list[Scored], part: str, metric: str) -> float | None:
    values = [getattr(run, part).get(metric) for run in runs]
    return None if None in values else fmean(values)


def _moved(before: float | None, after: float | None) -> list[str]:
    return (
        []
        if before is None or after is None
        else [f"{before:.2f}", f"{after:.2f}", f"{after - before:+.2f}"]
    )
