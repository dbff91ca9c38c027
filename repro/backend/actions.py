"""What each action of a run spec does, in whichever implementation it names."""

import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from repro.backend import ranks, run_files
from repro.backend.branches import leave_branch, take_branch
from repro.backend.card import IMAGE_HASH_LENGTH, ModelCard
from repro.backend.checkpoint import State, save_model
from repro.backend.device import cudnn_rules, forbid_tf32
from repro.backend.interface import Implementation
from repro.backend.live_state import copy_into, load_into
from repro.backend.run_files import proposals_file
from repro.backend.source import Source
from repro.backend.spec import RunSpec
from repro.backend.step_log import Clock, StepLog
from repro.backend.tensorboard import live_curves
from repro.backend.trace import trace_stages
from repro.backend.validation_log import Score, ValidationLog
from repro.backend.weights import first_weights
from repro.data.fingerprint import content_hashes
from repro.data.plan import Plan
from repro.data.proposals import write_proposals
from repro.data.split import Detections, ImageDetections
from repro.errors import DivergedError
from repro.files import atomic
from repro.user_code.model_files import code_digests, copy_code

type ShowProgress = Callable[[str, int, int], None]  # phase, done, total


class Actions:
    def __init__(
        self,
        spec: RunSpec,
        implementation: type[Implementation],
        show_progress: ShowProgress,
        score: Score,
    ) -> None:
        self.spec = spec
        self.show_progress = show_progress
        self.sources = {
            name: Source(file, proposals_file(spec.proposals, name) if spec.proposals else None)
            for name, file in (("train", spec.train_split), ("val", spec.val_split))
            if file
        }
        class_ids = next(iter(self.sources.values())).split.class_ids.tolist()
        self.card = ModelCard(
            recipe=spec.recipe,
            classes=list(spec.classes),
            class_ids=class_ids,
            code=code_digests(spec.recipe),
        )

        forbid_tf32()
        clock = Clock()
        self.implementation = implementation(spec, clock)
        self.step_log = StepLog(
            spec.folder, self.card, clock, spec.checkpoint_seconds, self._files_of_step
        )
        steps = spec.recipe.train.steps
        self.step_log.watchers.append(lambda done, _: show_progress("training", done, steps))
        self.validation_log = ValidationLog(spec, self.sources["val"].split, score)

    def train(self) -> None:
        weights_file = self.spec.folder / run_files.WEIGHTS
        if weights_file.exists():
            load_into(self.implementation.tensors(), weights_file)
        else:
            if ranks.rank() == 0:
                copy_code(self.spec.recipe, self.spec.folder)
            self._validate_before_training()
            self.step_log.watchers.append(lambda done, _: self._validate_if_due(done))
            if self.spec.branches:
                self._share_first_steps(self.spec.branches)
            with live_curves(self.step_log, self.spec.tensorboard and ranks.rank() == 0):
                self.run_steps()
            self._save_final_weights(weights_file)
        if ranks.rank() == 0:
            self.step_log.checkpoint.unlink(missing_ok=True)
        answers = self._store_predictions(run_files.PREDICTIONS, self._all_images("val"))
        if self.spec.curve_images:
            on_curve = [answers[image] for image in self.spec.curve_images]
            self.validation_log.add(self.spec.recipe.train.steps, on_curve)

    def predict(self) -> None:
        assert self.spec.start_from is not None
        load_into(self.implementation.tensors(), self.spec.start_from)
        self._store_predictions(run_files.PREDICTIONS, self._all_images("val"))

    def propose(self) -> None:
        assert self.spec.start_from is not None
        load_into(self.implementation.tensors(), self.spec.start_from)
        rpn = self.spec.recipe.rpn
        for name, source in self.sources.items():
            count = rpn.train_proposals if name == "train" else rpn.test_proposals
            boxes = (answer.boxes for answer in self._predict(name, self._all_images(name)))
            if ranks.rank() == 0:
                write_proposals(proposals_file(self.spec.folder, name), source.split, boxes, count)
            deque(boxes, maxlen=0)  # the other ranks must do their share too

    def trace(self) -> None:
        self.step_log.resume()
        replay = load_file(self.spec.replay) if self.spec.replay else {}
        start = self.starting_state()
        trace = trace_stages(self.implementation, self.sources, start, self.step_log, replay)
        save_file(trace, self.spec.folder / run_files.TRACE)

    def starting_state(self) -> State:
        shapes = {name: tensor.shape for name, tensor in self.implementation.tensors().items()}
        return State(first_weights(shapes, self.spec), momentum={}, step=0)

    def run_steps(self) -> None:
        """From the last checkpoint, or from the start."""
        start = self.step_log.resume() or self.starting_state()
        copy_into(self.implementation.tensors(), start.weights)
        start = start._replace(weights={})  # no second copy is held through the run
        steps = self.spec.recipe.train.steps
        if start.step == steps:
            return
        self.show_progress("training", start.step, steps)
        self._validate_if_due(start.step)  # a run may have been stopped just before it did

        # While training, a signal ends the run only after the step, with a checkpoint.
        usual_handler = signal.signal(signal.SIGTERM, lambda *_: self.step_log.request_stop())
        try:
            with cudnn_rules(search=self.spec.compiled and self.spec.variant != "stock"):
                self.implementation.train(self.sources["train"], start, self.step_log)
        finally:
            signal.signal(signal.SIGTERM, usual_handler)

    def _validate_before_training(self) -> None:
        """The start of the curve, and what the run must beat to count as having learned."""
        if self.spec.curve_images and not self.step_log.checkpoint.exists():
            copy_into(self.implementation.tensors(), self.starting_state().weights)
            answers = self._store_predictions(run_files.START_PREDICTIONS, self.spec.curve_images)
            self.validation_log.add(0, answers)

    def _validate_if_due(self, step: int) -> None:
        if step > 0 and step in self.spec.curve_steps:
            # Making a loader draws a random number, which training must not notice.
            with torch.random.fork_rng(devices=[]), cudnn_rules():
                answers = list(self._predict("val", self.spec.curve_images))
            self.validation_log.add(step, answers)

    def _share_first_steps(self, branches: Path) -> None:
        folder = self.spec.folder
        branch_step = self.spec.recipe.train.steps_at_first_rate

        def after_step(done: int, _: object) -> None:
            if done == branch_step and self.step_log.checkpoint.exists():
                leave_branch(branches, folder, done)

        ranks.wait_for_all()  # every rank has seen whether there was a checkpoint
        if ranks.rank() == 0:
            self.step_log.branch_step = branch_step
            self.step_log.watchers.append(after_step)
            if not self.step_log.checkpoint.exists():
                take_branch(branches, folder, branch_step)
        ranks.wait_for_all()

    def _save_final_weights(self, file: Path) -> None:
        final = State(self.implementation.tensors(), {}, self.spec.recipe.train.steps)
        if not final.is_finite():
            raise DivergedError(
                f"The weights are not finite after step {final.step}. Lower train.rate."
            )
        ranks.wait_for_all()  # or a late rank might find the file, and skip what the others did
        if ranks.rank() == 0:
            hashes = content_hashes(self.sources["train"].split.files.tolist())
            trained_on = sorted({content_hash[:IMAGE_HASH_LENGTH] for content_hash in hashes})
            save_model(file, self.card.model_copy(update={"trained_on": trained_on}), final)

    def _store_predictions(self, file_name: str, images: Sequence[int]) -> list[ImageDetections]:
        answers = list(self._predict("val", images))
        assert len(answers) == len(images)
        if ranks.rank() == 0:
            detections = Detections.collect(answers)
            if not self.spec.recipe.has_roi_head:
                levels = detections.labels
                detections = replace(detections, labels=np.zeros_like(levels))
                if file_name == run_files.PREDICTIONS and levels.any():
                    with atomic(self.spec.folder / run_files.LEVELS) as partial:
                        np.save(partial, levels.astype(np.uint8))
            detections.save(self.spec.folder / file_name)
        return answers

    def _predict(self, split: str, images: Sequence[int]) -> Iterator[ImageDetections]:
        share = [images[position] for position in ranks.own_share(len(images))]
        answers = self.implementation.predict(self.sources[split], share, split == "train")
        for done, answer in enumerate(ranks.joined(answers, len(images)), start=1):
            self.show_progress(f"predicting on {split}", done, len(images))
            yield answer

    def _all_images(self, split: str) -> range:
        return range(len(self.sources[split].split))

    def _files_of_step(self, step: int) -> list[str]:
        split = self.sources["train"].split
        groups = Plan(split, self.spec.recipe, self.spec.seed).groups(step)
        return [Path(split.files[view.image]).name for group in groups for view in group]
