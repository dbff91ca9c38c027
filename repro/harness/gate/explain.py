"""What changed between a reference and now, and what moved with it."""

from collections.abc import Iterator, Sequence

from repro.data.split import Split
from repro.errors import listing
from repro.harness.gate import judge
from repro.harness.gate.measure import KEPT_BOXES
from repro.harness.gate.reference import BoxSet, Measurement, Reference
from repro.metrics.breakdown import break_down
from repro.report.breakdown import BreakdownReport
from repro.report.gate import Check

_KEPT_IN_FORMAT_1 = 20


def what_changed(old: Reference, new: Reference) -> Iterator[str]:
    if old.kind == "results":
        yield "Data: the same annotations. Only the result file is new."
        return
    since = f" since {old.commit}" if old.commit else ""
    edited = [
        file for file in sorted(old.code | new.code) if old.code.get(file) != new.code.get(file)
    ]
    if old.format == 1:
        yield f"Code: changed{since}, when an earlier release recorded the reference."
    elif edited:
        yield f"Code: changed{since} in {listing(edited, 8)}."
    else:
        yield f"Code: the same{since}."
    yield "Data and recipe: the same."

    before = old.environment | {"precision": str(old.precision)}
    after = new.environment | {"precision": str(new.precision)}
    moved = [
        f"{key} is {after.get(key)} and was {value}"
        for key, value in before.items()
        if after.get(key) != value
    ]
    yield f"Environment: changed; {'; '.join(moved)}." if moved else "Environment: the same."
    if old.task == "faster" and not old.fixed.other_pooling:
        yield "This reference covers only its recipe's RoI pooling. A new one would cover both."


def where(old: Reference, checks: list[Check]) -> Iterator[str]:
    failed = [check for check in checks if check.verdict == "fail" and check.metric]
    if old.kind == "results" or not failed:
        return
    titles = judge.part_titles(old)
    if any(check.part == titles["rpn"] for check in failed):
        place = "The proposals moved, so look at the input, the trunk or the RPN."
    elif failed[0].part == titles.get("other_pooling"):
        place = f"Only the detections {failed[0].part} moved, so look at that operator."
    else:
        place = (
            "The proposals held and the detections moved, so look at the box head or AP's scorer."
        )
    if failed[0].level == judge.FIXED:
        yield (
            f"{place} The weights are the same, so prediction or scoring changed. If that was "
            "meant, record again."
        )
    else:
        yield f"{place} The fault lies in training: labels, sampling, losses or the optimiser."


def breakdown(
    truth: Split, old: Measurement, new: Measurement, checks: Sequence[Check]
) -> BreakdownReport | None:
    """Of the boxes behind the first score that did not pass, if both measurements have them."""
    open_checks = [check for check in checks if check.metric and check.verdict != "pass"]
    if not open_checks:
        return None
    first = next((check for check in open_checks if check.verdict == "fail"), open_checks[0])
    reference = old.reference
    box_set: BoxSet = "fixed"
    source = "the result files" if reference.kind == "results" else "the fixed weights"
    if first.level == judge.TRAINING:
        box_set = "first_seed"
        source = "the first seed"
    elif first.part == judge.part_titles(reference).get("other_pooling"):
        box_set = "other_pooling"
        source += f" {first.part}"
    if box_set not in old.boxes or box_set not in new.boxes:
        return None

    before, after = old.boxes[box_set], new.boxes[box_set]
    if reference.kind == "model":
        kept = _KEPT_IN_FORMAT_1 if reference.format == 1 else KEPT_BOXES
        after = after.best(kept)
        source += f", with at most {kept} boxes an image"
    return BreakdownReport(
        break_down(truth, before, after, proposals=reference.task == "rpn"),
        reference.data,
        labels=("reference", "now"),
        sources=[f"This breakdown is of {source}."],
    )
