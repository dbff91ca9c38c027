"""Does an experiment's runs, each once and after those that it needs, and records them."""

import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from repro.data.split import Detections
from repro.errors import InputError, RunError
from repro.harness.experiment import Experiment, Run
from repro.metrics.summary import Summary, scorer_version, summarise
from repro.runs import cluster
from repro.runs.implementations import implementation
from repro.runs.job import JOB, PREDICTIONS
from repro.runs.launcher import KeptWorker, Launch, launch
from repro.runs.progress import duration, messages
from repro.runs.record import Record, read_log


class Executor:
    """Use it in a `with` block, at whose end its worker is let go."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.request, self.dataset = (
            experiment,
            experiment.request,
            experiment.dataset,
        )
        self._worker = KeptWorker()
        self._failed: set[Path] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def announce(self, runs: Sequence[Run]) -> None:
        """Say what is about to happen, and refuse what cannot."""
        every = {run.folder: run for wanted in runs for run in wanted.with_needs()}
        if strangers := set(self.request.resume) - {
            folder.name for folder in every if folder.exists()
        }:
            raise InputError(
                f"--resume {min(strangers)}: {self.experiment.out / 'runs'} has no such run of these settings."
            )
        pending = [run for run in every.values() if not run.finished()]
        for impl in {run.job.impl for run in pending}:
            implementation(impl).check_installed()
        context = self.experiment.context
        messages.print(
            f"Profile {context.profile}, recipe {context.recipe}, on {context.data} "
            f"({context.train_images} training and {context.val_images} validation images), {context.device}."
        )
        for note in self.dataset.notes:
            messages.print(note)
        expected = (
            f", about {duration(sum(map(self._expected_seconds, pending)))} on two CPU cores"
            * bool(pending)
        )
        messages.print(
            f"{len(pending)} runs to do{expected}; {len(every) - len(pending)} finished ones are reused."
        )
        for groups in {
            run.job.recipe.train.groups
            for run in pending
            if run.job.recipe.train.groups % run.job.nproc
        }:
            messages.print(
                f"A step has {groups} groups of images, which {cluster.rank_count(self.request.nproc)} ranks cannot share evenly."
            )
        if context.profile != "full":
            messages.print(
                "For the paper's scale, add --profile full --data COCO_FOLDER on a machine with GPUs."
            )

    def complete(self, run: Run) -> Record:
        """The record of `run`, which is done first if need be, after the runs that it needs."""
        if run.folder in self._failed:  # several rows may need it, and it would only fail again
            raise RunError(f"{run.label} has failed.")
        if not run.finished():
            for needed in run.needs:
                self.complete(needed)
        run.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(run.folder / "lock")
        try:
            lock.acquire(blocking=False)
            lock.release()
        except Timeout:
            messages.print(f"Waiting for another command, which is working on {run.label}.")
        with lock:
            record = run.finished() or self._execute(run)
            if record.summary and record.summary.scorer != scorer_version(self.request.scorer):
                record = record.model_copy(update={"summary": self._score(run)})
                record.save(run.folder)
        return record

    def _execute(self, run: Run) -> Record:
        for older in sorted(run.folder.parent.glob(f"*-{run.spec}-*/{JOB}")):
            if older.parent != run.folder and older.parent.name.startswith(f"{run.row}-"):
                messages.print(
                    f"The code has changed since {older.parent.name}. That run is kept and not used; "
                    f"to use it or carry on with it, add --resume {older.parent.name}"
                )
        [outcome] = launch([Launch(run.label, run.job, run.folder)], self._worker)
        has_predictions = not outcome.error and run.job.action == "train"
        own_row = self.experiment.catalog.custom.rows.get(run.row)
        record = Record(
            status="failed" if outcome.error else "finished",
            error=outcome.error,
            name=run.folder.name,
            row=run.row,
            impl=run.job.impl,
            action=run.job.action,
            seed=run.job.seed,
            settings=run.job.recipe.model_dump(mode="json"),
            context=self.experiment.context,
            environment=outcome.environment,
            command=sys.argv[1:],
            ended=datetime.now(UTC).isoformat(timespec="milliseconds"),
            train_seconds=sum(entry["seconds"] for entry in read_log(run.folder)),
            summary=self._score(run) if has_predictions else None,
            **own_row.model_dump(include={"table", "title"}) if own_row else {},
        )
        record.save(run.folder)
        if outcome.error:
            self._failed.add(run.folder)
        outcome.check(run.label)
        scores = list(record.summary.scores.items())[:2] if record.summary else []
        shown = "".join(f", {name} {value:.1f}" for name, value in scores if value is not None)
        messages.print(f"Finished {run.label}{shown}.")
        return record

    def _score(self, run: Run) -> Summary:
        found, proposals = (
            Detections.load(run.folder / PREDICTIONS),
            not run.job.recipe.has_roi_head,
        )
        return summarise(self.dataset.val, found, proposals=proposals, scorer=self.request.scorer)

    def _expected_seconds(self, run: Run) -> float:
        recipe = run.job.recipe
        per_step = self.experiment.catalog.profile.seconds_per_step[recipe.task]
        images = len(self.dataset.val) + len(self.dataset.train) * (run.job.action == "propose")
        steps = recipe.train.steps * (run.job.action == "train")
        return 1 + per_step * (steps + images / recipe.train.batch)
