"""One model at a time: train it, or score it on a data set."""

import json
from pathlib import Path
from typing import NamedTuple

from repro.backend.card import ModelCard, load_card
from repro.data.dataset import open_validation
from repro.data.split import Detections
from repro.errors import InputError
from repro.files import write_text
from repro.harness.executor import Executor
from repro.harness.experiment import Experiment
from repro.metrics.recall import Scores
from repro.metrics.summary import Summary, summarise
from repro.runs import cluster
from repro.runs.environment import choose_device
from repro.runs.implementations import implementation
from repro.runs.job import PREDICTIONS, WEIGHTS, Job
from repro.runs.launcher import Launch, launch
from repro.runs.scratch import scratch_folder
from repro.settings.request import Request


class Trained(NamedTuple):
    weights: Path
    proposer: Path | None  # the RPN that a Fast R-CNN was trained with
    scores: Scores
    data: str


def train(request: Request, row: str, impl: str, seed: int) -> Trained:
    experiment = Experiment(request, [row])
    run = experiment.run(row, impl, seed)
    with Executor(experiment) as executor:
        executor.announce([run])
        summary = executor.complete(run).summary
    assert summary is not None
    proposer = next(
        (needed.job.start_from for needed in run.needs if needed.job.action == "propose"), None
    )
    return Trained(run.folder / WEIGHTS, proposer, summary.scores, experiment.dataset.name)


def evaluate(
    request: Request, weights: Path, proposer: Path | None, impl: str
) -> tuple[str, Summary]:
    """The data's name, and scores on its validation split. With `request.out`, COCO results are written there."""
    card, proposer_card = checked_cards(weights, proposer)
    implementation(impl).check_installed()
    implementation(impl).caveat(card.recipe)
    data, split = open_validation(
        request, card.classes if card.recipe.has_roi_head else [], card.class_ids
    )

    with scratch_folder("evaluate") as scratch:
        split.save(scratch / "val.npz")
        job = Job(
            impl=impl,
            action="predict",
            recipe=card.recipe,
            seed=0,
            device=choose_device(request.device, request.nproc),
            nproc=cluster.rank_count(request.nproc),
            precision=request.precision,
            train_split=None,
            val_split=scratch / "val.npz",
            start_from=weights.resolve(),
            proposals=scratch / "rpn" if proposer else None,
        )
        launches = [Launch(weights.name, job, scratch / "model")]
        if proposer and proposer_card:
            changes = {
                "action": "propose",
                "recipe": proposer_card.recipe,
                "start_from": proposer.resolve(),
            }
            launches.insert(
                0,
                Launch(
                    "RPN", job.model_copy(update=changes | {"proposals": None}), scratch / "rpn"
                ),
            )
        for one, outcome in zip(launches, launch(launches), strict=True):
            outcome.check(one.label)
        found = Detections.load(scratch / "model" / PREDICTIONS)

    if request.out:
        write_text(
            request.out / "results.json",
            json.dumps(found.as_coco(split.image_ids, split.class_ids)),
        )
    return data, summarise(
        split, found, proposals=not card.recipe.has_roi_head, scorer=request.scorer
    )


def checked_cards(weights: Path, proposer: Path | None) -> tuple[ModelCard, ModelCard | None]:
    card, proposer_card = load_card(weights), load_card(proposer) if proposer else None
    if card.recipe.task == "fast" and not (proposer_card and proposer_card.recipe.task == "rpn"):
        raise InputError(
            f"{weights} is a Fast R-CNN, which needs proposals. Name an RPN's weights with --proposer."
        )
    if card.recipe.task != "fast" and proposer:
        raise InputError(f"{weights} makes its own proposals, so it takes no --proposer.")
    return card, proposer_card
