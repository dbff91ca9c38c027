"""What each kind of job does, with whichever side it names."""

import pkgutil
import signal
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors.torch import load_file, save_file

from repro.backend import ranks
from repro.backend.card import ModelCard
from repro.backend.checkpoint import State, save_model
from repro.backend.interface import Setup, Side, Source, copy_into, load_into, set_kernel_rules
from repro.backend.step_log import StepLog
from repro.backend.trace import trace_side
from repro.backend.weights import starting_weights
from repro.collector import collector_paused
from repro.data.plan import Plan
from repro.data.proposals import write_proposals
from repro.data.split import Detections, ImageDetections
from repro.errors import DivergedError
from repro.runs import job as names
from repro.runs.curves import live_curves
from repro.runs.implementations import implementation
from repro.runs.job import Job, proposals_file

Report = Callable[[str, int, int], None]  # phase, done, total


class Work:
    def __init__(self, job: Job, folder: Path, report: Report) -> None:
        self.job, self.folder, self.report = job, folder, report
        self.sources = {
            name: Source(file, proposals_file(job.proposals, name) if job.proposals else None)
            for name, file in (("train", job.train_split), ("val", job.val_split))
            if file
        }
        split = next(iter(self.sources.values())).split
        self.card = ModelCard(
            recipe=job.recipe, classes=split.classes.tolist(), class_ids=split.class_ids.tolist()
        )
        choices = job.model_dump(include={"seed", "device", "precision", "variant", "compiled"})
        self.setup = Setup(
            job.recipe, len(split.classes), **choices, one_at_a_time=bool(job.timing), folder=folder
        )
        set_kernel_rules(self.setup)
        with collector_paused():
            side_class = pkgutil.resolve_name(
                implementation(job.impl, only_timed=bool(job.timing)).side
            )
        self.side: Side = side_class(self.setup)
        self.step_log = StepLog(
            folder, self.card, self.setup.clock, job.checkpoint_seconds, self._files_of_step
        )
        self.step_log.watchers.append(
            lambda done, _: report("training", done, job.recipe.train.steps)
        )

    def train(self) -> None:
        weights = self.folder / names.WEIGHTS
        if not weights.exists():
            with live_curves(self.step_log, self.job.tensorboard and ranks.rank() == 0):
                self.run_steps()
            final = State(self.side.tensors(), {}, self.job.recipe.train.steps)
            if not final.is_finite():
                raise DivergedError(
                    f"The weights are not finite after step {final.step}. Lower train.rate."
                )
            ranks.wait_for_all()  # or a late rank might find the file, and skip what the others did
            if ranks.rank() == 0:
                save_model(weights, self.card, final)
        else:
            load_into(self.side.tensors(), weights)
        if ranks.rank() == 0:
            self.step_log.checkpoint.unlink(missing_ok=True)
        self._store_predictions()

    def run_steps(self) -> None:
        start = self.step_log.resume() or self.start()
        copy_into(self.side.tensors(), start.weights)
        start = start._replace(weights={})  # no second copy is held through the run
        if start.step == self.job.recipe.train.steps:
            return
        self.report("training", start.step, self.job.recipe.train.steps)
        # While training, a signal ends the run only after the step, with a checkpoint.
        previous = signal.signal(
            signal.SIGTERM, lambda *_: setattr(self.step_log, "stop_requested", True)
        )
        try:
            self.side.train(self.sources["train"], start, self.step_log)
        finally:
            signal.signal(signal.SIGTERM, previous)

    def predict(self) -> None:
        assert self.job.start_from is not None
        load_into(self.side.tensors(), self.job.start_from)
        self._store_predictions()

    def propose(self) -> None:
        assert self.job.start_from is not None
        load_into(self.side.tensors(), self.job.start_from)
        rpn = self.job.recipe.rpn
        for name, source in self.sources.items():
            count = rpn.train_proposals if name == "train" else rpn.test_proposals
            boxes = (found.boxes for found in self._found(name))
            if ranks.rank() == 0:
                write_proposals(proposals_file(self.folder, name), source.split, boxes, count)
            deque(boxes, maxlen=0)

    def trace(self) -> None:
        self.step_log.resume()
        replay = load_file(self.job.replay) if self.job.replay else {}
        train, val = self.sources.values()
        trace = trace_side(
            self.side, self.job.recipe, train, val, self.start(), self.step_log, replay
        )
        save_file(trace, self.folder / names.TRACE)

    def start(self) -> State:
        shapes = {name: tensor.shape for name, tensor in self.side.tensors().items()}
        return State(
            starting_weights(shapes, self.job.seed, self.job.imagenet, self.job.start_from), {}, 0
        )

    def _store_predictions(self) -> None:
        found = list(self._found("val"))
        assert len(found) == len(self.sources["val"].split)
        if ranks.rank() == 0:
            Detections.collect(found).save(self.folder / names.PREDICTIONS)

    def _found(self, split: str) -> Iterator[ImageDetections]:
        source, total = self.sources[split], len(self.sources[split].split)
        own = self.side.predict(source, ranks.own_share(total), for_training=split == "train")
        for done, found in enumerate(ranks.joined(own, total), start=1):
            self.report(f"predicting on {split}", done, total)
            yield found

    def _files_of_step(self, step: int) -> list[str]:
        split = self.sources["train"].split
        groups = Plan(split, self.job.recipe, self.job.seed).groups(step)
        return [Path(split.files[view.image]).name for group in groups for view in group]
