"""The process that does a job: `python -m repro.runs.worker FOLDER...`. It is the same for every side."""

import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file

from repro.data.proposals import write_proposals
from repro.data.split import Detections, Found
from repro.engine.checkpoint import ModelCard, State, check_fit, load_model, save_model
from repro.engine.journal import Journal
from repro.engine.side import Setup, Side, Source, copy_into, set_exact_float32
from repro.engine.trace import trace_side
from repro.engine.weights import starting_weights
from repro.errors import ReproError, RunError
from repro.files import write_text
from repro.runs import job as names
from repro.runs.environment import describe_environment
from repro.runs.implementations import implementation
from repro.runs.job import Job, Outcome, proposals_file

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
        self.card = ModelCard(recipe=job.recipe, classes=split.classes.tolist(), class_ids=split.class_ids.tolist())
        setup = Setup(job.recipe, len(split.classes), job.seed, job.device, job.precision, job.tuned, folder)
        self.side: Side = pkgutil.resolve_name(implementation(job.impl).side)(setup)
        self.shapes = {name: tensor.shape for name, tensor in self.side.tensors().items()}
        self.journal = Journal(folder, self.card, job.checkpoint_seconds, self._report_step)

    def train(self) -> None:
        if not (self.folder / names.WEIGHTS).exists():
            self.time()
            final = State(self.side.tensors(), {}, self.job.recipe.train.steps)
            if not final.is_finite():
                raise RunError(f"The weights are not finite after step {final.step}. Lower train.rate.")
            save_model(self.folder / names.WEIGHTS, self.card, final)
        self.journal.checkpoint.unlink(missing_ok=True)
        self.predict(self.folder / names.WEIGHTS)

    def time(self) -> None:
        start = self.journal.resume() or self._start()
        if start.step == self.job.recipe.train.steps:
            copy_into(self.side.tensors(), start.weights)
            return
        self._report_step(start.step)
        # While training, a signal ends the run only after the step, with a checkpoint.
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self.journal, "stop_requested", True))
        try:
            self.side.train(self.sources["train"], start, self.journal)
        finally:
            signal.signal(signal.SIGTERM, previous)

    def predict(self, model: Path | None = None) -> None:
        self._load(model or self.job.start_from)
        Detections.collect(self._found("val")).save(self.folder / names.PREDICTIONS)

    def propose(self) -> None:
        self._load(self.job.start_from)
        rpn = self.job.recipe.rpn
        for name, source in self.sources.items():
            count = rpn.train_proposals if name == "train" else rpn.test_proposals
            boxes = (found.boxes for found in self._found(name))
            write_proposals(proposals_file(self.folder, name), source.split, boxes, count)

    def trace(self) -> None:
        self.journal.resume()
        replay = load_file(self.job.replay) if self.job.replay else {}
        train, val = self.sources.values()
        trace = trace_side(self.side, self.job.recipe, train, val, self._start(), self.journal, replay)
        save_file(trace, self.folder / names.TRACE)

    def _start(self) -> State:
        return State(starting_weights(self.shapes, self.job.seed, self.job.imagenet, self.job.start_from), {}, 0)

    def _load(self, model: Path | None) -> None:
        assert model is not None
        weights = load_model(model)[1].weights
        check_fit(weights, self.shapes, model)
        copy_into(self.side.tensors(), weights)

    def _found(self, split: str) -> Iterator[Found]:
        source = self.sources[split]
        for done, found in enumerate(self.side.predict(source, for_training=split == "train"), start=1):
            self.report(f"predicting on {split}", done, len(source.split))
            yield found

    def _report_step(self, done: int) -> None:
        self.report("training", done, self.job.recipe.train.steps)


def do_job(folder: Path, report: Report) -> Outcome:
    job = Job.model_validate_json((folder / names.JOB).read_bytes())
    set_exact_float32()
    try:
        work = Work(job, folder, report)
        getattr(work, job.action)()
        return Outcome(environment=describe_environment(job.device) | work.side.environment())
    except ReproError as error:
        return Outcome(error=str(error), exit_status=error.exit_status)
    except Exception as error:
        traceback.print_exc()
        return Outcome(error=f"{type(error).__name__}: {error} (see {folder / names.WORKER_OUTPUT})", exit_status=1)


def main(folders: list[Path]) -> None:
    # Standard output is the launcher's progress channel; whatever libraries print goes to the log instead.
    channel = os.dup(sys.stdout.fileno())

    def report(number: int, phase: str, done: int, total: int) -> None:
        try:
            os.write(channel, f"{number}\t{phase}\t{done}\t{total}\n".encode())
        except BrokenPipeError:  # the launcher was killed, and its lock on the folder is gone
            raise SystemExit(1) from None

    for number, folder in enumerate(folders):
        with (folder / names.WORKER_OUTPUT).open("a") as output:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(output.fileno(), stream.fileno())
        write_text(folder / names.OUTCOME, do_job(folder, partial(report, number)).model_dump_json())


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
