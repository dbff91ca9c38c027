"""Did a change cost AP or AR, and where? Compares two runs, models or result files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from repro.backend.run_files import PREDICTIONS
from repro.data.coco import in_folder
from repro.data.fingerprint import annotations_fingerprint
from repro.data.layouts import scored_place
from repro.data.place import image_folder
from repro.data.split import Array, Detections, Split
from repro.errors import InputError
from repro.harness.model_cards import checked_cards
from repro.harness.result_files import read_scored
from repro.metrics.breakdown import break_down
from repro.metrics.lvis import apply_lvis_rules
from repro.report.breakdown import BreakdownReport
from repro.settings.request import Request
lazy from repro.backend.card import load_card
lazy from repro.harness import single
lazy from repro.runs import record

MOST_CLASSES = 5000  # the confusion matrix grows with their square
_IMAGES_LOOKED_FOR = 20


@dataclass(frozen=True)
class _Source:
    path: Path
    kind: Literal["run", "model", "result file"]
    gives_proposals: bool | None = None  # a result file does not say
    proposer: Path | None = None


class _Answers(NamedTuple):
    data: str
    truth: Split
    boxes: Detections
    notes: Sequence[str] = ()


def compare(
    request: Request,
    paths: tuple[Path, Path],
    *,
    truth: Path | None,
    proposals: bool,
    sizes: Sequence[float],
    proposers: Sequence[Path],
    impl: str,
) -> BreakdownReport:
    sources = _with_proposers([_identify(path) for path in paths], proposers, request.trust_code)
    _check_flags(sources, request, truth)
    proposals = proposals or _gives_proposals(sources)

    # Models come last: a mistake in the other input is then found before their long work.
    answers = {
        source: _answers(source, request, truth, proposals, impl)
        for source in sorted(dict.fromkeys(sources), key=lambda source: source.kind == "model")
    }
    a, b = _on_same_images(answers[sources[0]], answers[sources[1]], proposals)
    if a.truth.crowd.all():
        raise InputError(f"{a.data} has no object to score.")
    if len(a.truth.classes) > MOST_CLASSES:
        raise InputError(f"{a.data} has more classes than the limit of {MOST_CLASSES}.")
    return BreakdownReport(
        break_down(a.truth, a.boxes, b.boxes, proposals=proposals, sizes=sizes),
        a.data,
        sources=[
            f"{label} is the {source.kind} {source.path}."
            for label, source in zip("AB", sources, strict=True)
        ],
        notes=_joined(a.notes, b.notes),
    )


def with_images(split: Split, annotations: Path, images: Path | None) -> Split:
    """The split with paths to its images, which lie in `images` or where its layout has them."""
    return in_folder(split, images or image_folder(scored_place(annotations), split.files.tolist()))


def _has_pixels(split: Split) -> bool:
    return any(Path(file).is_file() for file in split.files[:_IMAGES_LOOKED_FOR])


def _joined(notes_a: Sequence[str], notes_b: Sequence[str]) -> list[str]:
    """A note that only one of the two has says which."""
    return [
        *(note for note in notes_a if note in notes_b),
        *(f"A: {note}" for note in notes_a if note not in notes_b),
        *(f"B: {note}" for note in notes_b if note not in notes_a),
    ]


def _identify(path: Path) -> _Source:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if path.is_dir():
        run = record.read_record(path)
        if not (run and run.summary and (path / PREDICTIONS).is_file()):
            raise InputError(
                f"{path} is not a finished run with predictions. Name one of the folders under "
                "runs/ in the output of `train` or `reproduce`."
            )
        return _Source(path, "run", "AP" not in run.summary.scores)
    if path.suffix.lower() in (".safetensors", ".pth", ".pt"):
        return _Source(path, "model", not load_card(path).recipe.has_roi_head)
    return _Source(path, "result file")


def _with_proposers(
    sources: list[_Source], proposers: Sequence[Path], trust_code: bool
) -> list[_Source]:
    """One RPN serves every Fast R-CNN; of two, the first is A's."""
    takers = [
        position
        for position, source in enumerate(sources)
        if source.kind == "model" and load_card(source.path).recipe.task == "fast"
    ]
    if len(proposers) > len(takers):
        raise InputError("--proposer is given at most once for each model that is a Fast R-CNN.")
    given = dict(zip(takers, [*proposers, *proposers], strict=False))
    sources = [
        replace(source, proposer=given.get(position)) for position, source in enumerate(sources)
    ]
    for source in sources:
        if source.kind == "model":
            checked_cards(source.path, source.proposer, trust_code)
    return sources


def _check_flags(sources: list[_Source], request: Request, truth: Path | None) -> None:
    kinds = {source.kind: source.path for source in sources}
    if "result file" in kinds and not truth:
        raise InputError(f"Name the annotations that {kinds['result file']} is about with --truth.")
    if truth and "result file" not in kinds:
        raise InputError("--truth goes with result files. A model takes --data.")
    if "model" not in kinds and (request.data or request.val_annotations or request.val_share):
        raise InputError(
            "--data, --val-annotations and --val-share go with models. A run keeps its own "
            "validation set, and a result file takes --truth."
        )
    if request.val_images and not request.val_images.is_dir():
        raise InputError(f"There is no folder {request.val_images}.")


def _gives_proposals(sources: list[_Source]) -> bool:
    paths = {source.gives_proposals: source.path for source in sources}
    if True in paths and False in paths:
        raise InputError(
            f"{paths[True]} gives proposals and {paths[False]} detections. To compare them by AR, "
            "ignoring classes, add --proposals."
        )
    return True in paths


def _answers(
    source: _Source, request: Request, truth: Path | None, proposals: bool, impl: str
) -> _Answers:
    if source.kind == "model":
        return _Answers(*single.predict_validation(request, source.path, source.proposer, impl))
    if source.kind == "run":
        run = record.read_record(source.path)
        assert run is not None
        boxes = Detections.load(source.path / PREDICTIONS)
        data = run.places[0].setup.data if run.places else source.path.name
        return _Answers(data, record.validation_split(source.path), boxes)
    assert truth is not None
    scored = read_scored(truth, source.path, proposals=proposals)
    split = with_images(scored.truth, truth, request.val_images)
    return _Answers(truth.name, split, scored.detections, scored.notes)


def _on_same_images(a: _Answers, b: _Answers, proposals: bool) -> tuple[_Answers, _Answers]:
    """With one list of images and of classes. A run may have used only part of the images."""
    different = InputError(
        f"A and B were not scored on the same annotations: A has {len(a.truth)} images of "
        f"{a.data}, and B {len(b.truth)} of {b.data}. Compare their models on one --data."
    )
    shared = np.intersect1d(a.truth.image_ids, b.truth.image_ids)
    if len(shared) < max(len(a.truth), len(b.truth)):
        if not len(shared):
            raise different
        a, b = _restricted(a, shared), _restricted(b, shared)
    if not proposals:  # a result file comes with these rules applied, and the others do not
        a, b = _by_lvis_rules(a), _by_lvis_rules(b)
    if not np.array_equal(a.truth.classes, b.truth.classes):
        ids: dict[str, str] = {}
        for split in (a.truth, b.truth):
            ids |= zip(split.classes.tolist(), split.class_ids.tolist(), strict=True)
        a, b = (_with_classes(answers, ids, proposals) for answers in (a, b))
    # A result file's annotations need not give the images' sizes, nor its folder hold them.
    same_sizes = replace(b.truth, sizes=a.truth.sizes, classes=a.truth.classes)
    if annotations_fingerprint(a.truth) != annotations_fingerprint(same_sizes):
        raise different
    if not _has_pixels(a.truth):
        a = a._replace(truth=b.truth)
    return a, b


def _restricted(answers: _Answers, image_ids: Array) -> _Answers:
    kept = np.flatnonzero(np.isin(answers.truth.image_ids, image_ids))
    boxes = answers.boxes.subset(np.isin(answers.boxes.images, kept))
    boxes = replace(boxes, images=np.searchsorted(kept, boxes.images))
    note = f"Only the {len(kept)} images that both have are compared."
    return _Answers(answers.data, answers.truth.subset(kept), boxes, [*answers.notes, note])


def _by_lvis_rules(answers: _Answers) -> _Answers:
    truth, boxes = apply_lvis_rules(answers.truth, answers.boxes)
    return answers._replace(truth=truth, boxes=boxes)


def _with_classes(answers: _Answers, ids: dict[str, str], proposals: bool) -> _Answers:
    """`ids` has every class by its name."""
    names = list(ids)
    boxes = answers.boxes
    if not proposals:
        positions = np.array([names.index(name) for name in answers.truth.classes])
        boxes = replace(boxes, labels=positions[boxes.labels])
    truth = answers.truth.with_classes(names, list(ids.values()))
    return answers._replace(truth=truth, boxes=boxes)
