"""One model at a time: train it, or score it on a data set."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from repro.backend.card import IMAGE_HASH_LENGTH, ModelCard, load_card
from repro.backend.run_files import PREDICTIONS, WEIGHTS
from repro.backend.spec import RunSpec
from repro.data.dataset import COCO_IMAGE_COUNTS, SAME_SPLITS, open_validation
from repro.data.fingerprint import content_hashes
from repro.data.problems import Problems
from repro.data.split import Detections, Split
from repro.errors import InputError, counted
from repro.files import file_digest, write_text
from repro.harness.model_cards import checked_cards
from repro.metrics.caps import with_room_for
from repro.metrics.recall import Scores
from repro.metrics.summary import Summary, summarise
from repro.runs import cluster
from repro.runs.environment import choose_device
from repro.runs.executor import Executor
from repro.runs.implementations import implementation
from repro.runs.launcher import run_all
from repro.runs.planner import Planner
from repro.runs.progress import messages
from repro.runs.scratch import scratch_folder
from repro.settings.request import Request

_STAMP = ".evaluate-digest"  # of the results.json that `evaluate` wrote beside it


class Trained(NamedTuple):
    weights: Path
    proposer: Path | None  # the RPN that a Fast R-CNN was trained with
    scores: Scores
    data: str


def train(request: Request, row: str, impl: str, seed: int) -> tuple[Trained, Summary]:
    planner = Planner(request, [row])
    spec = planner.row_spec(row, impl, seed)
    # A Fast R-CNN is of no use without its RPN, so that must be there too.
    rpns = [needed.needs[0] for needed in spec.needs if needed.action == "propose"]
    with Executor(planner) as executor:
        executor.announce([*rpns, spec])
        for rpn in rpns:
            executor.complete(rpn)
        summary = executor.complete(spec).summary
    assert summary is not None
    proposer = rpns[0].folder / WEIGHTS if rpns else None
    return Trained(spec.folder / WEIGHTS, proposer, summary.scores, planner.dataset.name), summary


def evaluate(
    request: Request, weights: Path, proposer: Path | None, impl: str
) -> tuple[str, Summary]:
    """The data's name, and scores on its validation split. `request.out` gets the COCO results."""
    if request.out:
        _refuse_replacing_other_results(request.out)
    data, split, detections = predict_validation(request, weights, proposer, impl)
    if request.out:
        results = detections.as_coco(split.image_ids, split.class_ids)
        write_text(request.out / "results.json", json.dumps(results))
        write_text(request.out / _STAMP, file_digest(request.out / "results.json"))
    proposals = not load_card(weights).recipe.has_roi_head
    return data, summarise(split, detections, proposals=proposals, scorer=request.scorer)


def predict_validation(
    request: Request, weights: Path, proposer: Path | None, impl: str
) -> tuple[str, Split, Detections]:
    """The data's name, its validation images that the model has not seen, and the answers."""
    card, proposer_card = checked_cards(weights, proposer, request.trust_code)
    known = implementation(impl)
    known.check_installed()
    known.caveat(card.recipe)
    classes = card.classes if card.recipe.has_roi_head else []
    problems = Problems()
    data, split = open_validation(
        request, classes, card.class_ids, problems, card.recipe.input.short_side
    )
    for note in problems.notes():
        messages.print(note)
    data, split = _unseen(card, data, split)

    with scratch_folder("evaluate") as scratch:
        split.save(scratch / "val.npz")
        spec = RunSpec(
            label=weights.name,
            folder=scratch / "model",
            impl=impl,
            code=known.code().digest(),
            action="predict",
            recipe=with_room_for(split, card.recipe),
            precision=request.precision,
            device=choose_device(request.device, request.nproc),
            nproc=cluster.rank_count(request.nproc),
            classes=tuple(split.classes.tolist()),
            val_split=scratch / "val.npz",
            start_from=weights.resolve(),
        )
        if proposer and proposer_card:
            rpn = spec.but(
                label="RPN",
                folder=scratch / "rpn",
                action="propose",
                recipe=with_room_for(split, proposer_card.recipe),
                start_from=proposer.resolve(),
            )
            run_all([rpn, spec.but(proposals=rpn.folder)])
        else:
            run_all([spec])
        return data, split, Detections.load(spec.folder / PREDICTIONS)


def _refuse_replacing_other_results(out: Path) -> None:
    results, stamp = out / "results.json", out / _STAMP
    if results.exists() and not (stamp.exists() and stamp.read_text() == file_digest(results)):
        raise InputError(
            f"{results} exists, and `evaluate` did not write it. Move it, or choose another --out."
        )


def _unseen(card: ModelCard, data: str, split: Split) -> tuple[str, Split]:
    """The split without the images that the model was trained on, and a name that says so."""
    # The protocol of published results fixes val2017, whatever it shares with train2017.
    is_coco = (len(split), len(split.classes)) == (COCO_IMAGE_COUNTS[1], 80)
    trained_on = set(card.trained_on)
    hashes = content_hashes(split.files.tolist()) if trained_on else []
    seen = np.array([content_hash[:IMAGE_HASH_LENGTH] in trained_on for content_hash in hashes])
    if not seen.any() or (is_coco and seen.mean() < 0.01):
        return data, split
    if seen.all():
        return data + SAME_SPLITS, split
    left_out = f"{counted(int(seen.sum()), 'image')} that the model was trained on"
    messages.print(f"Left out {left_out}; {len(split) - seen.sum()} remain.")
    return f"{data}, without {left_out}", split.subset(np.flatnonzero(~seen))
