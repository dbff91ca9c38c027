"""Does kept runs, each once and after those that it needs, and records them."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from repro.backend.run_files import PREDICTIONS, RECORD, SPEC, START_PREDICTIONS
from repro.backend.spec import RunSpec
from repro.data.split import Detections
from repro.errors import InputError, RunError
from repro.metrics.summary import Summary, scorer_version, summarise_run
from repro.runs import key, launcher
from repro.runs.implementations import implementation
from repro.runs.planner import Planner
from repro.runs.progress import duration, messages
from repro.runs.record import Place, Record, read_log, read_record


def finished_record(spec: RunSpec) -> Record | None:
    """None unless the run has finished, and all that it wrote is still there."""
    record = read_record(spec.folder)
    if record and record.status == "finished" and all(map(Path.is_file, spec.outputs)):
        return record
    return None


class Executor:
    """Use it in a `with` block, at whose end its worker is let go."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._scorer = scorer_version(planner.request.scorer)
        self._worker = launcher.KeptWorker()
        self._failed: set[Path] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()
        self.planner.features.close()

    def announce(self, specs: Sequence[RunSpec]) -> None:
        """Say what is about to happen, and refuse what cannot."""
        planner, dataset = self.planner, self.planner.dataset
        every = {spec.folder: spec for wanted in specs for spec in wanted.with_needs()}
        existing = {folder.name for folder in every if folder.exists()}
        if strangers := set(planner.request.resume) - existing:
            raise InputError(
                f"--resume {min(strangers)}: {planner.out / 'runs'} has no such run of these "
                "settings."
            )
        pending = {spec.folder: spec for wanted in specs for spec in _to_do(wanted)}.values()
        for impl in {spec.impl for spec in pending}:
            implementation(impl).check_installed()

        profile = planner.catalog.profile_name
        messages.print(
            f"Profile {profile}, recipe {planner.catalog.recipe_name}, on {dataset.name} "
            f"({len(dataset.train)} training and {len(dataset.val)} validation images), "
            f"{planner.device}."
        )
        for note in dataset.notes:
            messages.print(note)
        seconds = sum(map(self._expected_seconds, pending))
        expected = f", about {duration(seconds)} on two CPU cores" if pending else ""
        reused = len(every) - len(pending)
        messages.print(f"{len(pending)} runs to do{expected}; {reused} finished ones are reused.")
        if size := planner.features.announcement(pending):
            messages.print(size)
        for groups in {spec.recipe.train.groups for spec in pending}:
            if groups % planner.ranks:
                messages.print(
                    f"A step has {groups} groups of images, which {planner.ranks} ranks cannot "
                    "share evenly."
                )
        if profile != "full":
            messages.print(
                "For the paper's scale, add --profile full --data COCO_FOLDER on a machine with "
                "GPUs."
            )

    def complete(self, spec: RunSpec) -> Record:
        """The record of a run, which is done first if need be, after the runs that it needs."""
        if spec.folder in self._failed:  # several rows may need it, and it would only fail again
            raise RunError(f"{spec.label} has failed.")
        if not finished_record(spec):
            for needed in spec.needs:
                self.complete(needed)
        with _locked(spec.folder, spec.label):
            if record := finished_record(spec):
                return self._reuse(spec, record)
            return self._execute(spec)

    def score_earlier_runs_again(self) -> None:
        """A table also shows runs of earlier commands, and one scorer must judge them all."""
        for file in self.planner.out.glob(f"runs/*/{RECORD}"):
            with suppress(InputError, OSError, ValueError):  # the report names what it cannot read
                record = read_record(file.parent)
                if record and record.summary and record.summary.scorer != self._scorer:
                    spec = RunSpec.model_validate_json(file.with_name(SPEC).read_bytes())
                    if spec.data_fingerprint == self.planner.dataset.fingerprint:
                        summary = self._score(spec.but(folder=file.parent))
                        record.model_copy(update={"summary": summary}).save(file.parent)

    def _reuse(self, spec: RunSpec, record: Record) -> Record:
        updated = record.model_copy(update={"places": self._places(spec, record)})
        if record.summary and record.summary.scorer != self._scorer:
            updated = updated.model_copy(update={"summary": self._score(spec)})
        if updated != record:
            updated.save(spec.folder)
        return updated

    def _execute(self, spec: RunSpec) -> Record:
        earlier = read_record(spec.folder)
        _say_why_it_is_not_reused(spec, earlier)
        [outcome] = launcher.launch([spec], self._worker)
        has_predictions = spec.action == "train" and not outcome.error
        record = Record(
            status="failed" if outcome.error else "finished",
            error=outcome.error,
            name=spec.folder.name,
            row=spec.row,
            impl=spec.impl,
            action=spec.action,
            seed=spec.seed,
            settings=spec.recipe.model_dump(mode="json"),
            places=self._places(spec, earlier),
            environment=outcome.environment,
            command=sys.argv[1:],
            ended=datetime.now(UTC).isoformat(timespec="milliseconds"),
            train_seconds=sum(entry["seconds"] for entry in read_log(spec.folder)),
            summary=self._score(spec) if has_predictions else None,
            cost=outcome.measured,
        )
        record.save(spec.folder)
        if outcome.error:
            self._failed.add(spec.folder)
        outcome.check(spec.label)

        scores = list(record.summary.scores.items())[:2] if record.summary else []
        shown = "".join(f", {name} {score:.1f}" for name, score in scores if score is not None)
        messages.print(f"Finished {spec.label}{shown}.")
        return record

    def _places(self, spec: RunSpec, earlier: Record | None) -> list[Place]:
        """Those in this request's tables, and those that other requests gave the same run."""
        places = [*(earlier.places if earlier else []), *self.planner.places(spec)]
        return list({place.cell: place for place in places}.values())

    def _score(self, spec: RunSpec) -> Summary:
        start_file = spec.folder / START_PREDICTIONS
        return summarise_run(
            self.planner.dataset.val,
            Detections.load(spec.folder / PREDICTIONS),
            spec.start_images,
            Detections.load(start_file) if start_file.exists() else None,
            proposals=not spec.recipe.has_roi_head,
            scorer=self.planner.request.scorer,
        )

    def _expected_seconds(self, spec: RunSpec) -> float:
        dataset, settings = self.planner.dataset, spec.recipe.train
        if spec.action == "propose":
            steps = (len(dataset.train) + len(dataset.val)) / settings.batch
        else:
            steps = settings.steps + len(dataset.val) / settings.batch
        return 1 + steps * self.planner.catalog.profile.seconds_per_step[spec.recipe.task]


def _to_do(spec: RunSpec) -> list[RunSpec]:
    if finished_record(spec):
        return []
    return [*(pending for needed in spec.needs for pending in _to_do(needed)), spec]


@contextmanager
def _locked(folder: Path, label: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
        lock.release()
    except Timeout:
        messages.print(f"Waiting for another command, which is working on {label}.")
    with lock:
        yield


def _say_why_it_is_not_reused(spec: RunSpec, earlier: Record | None) -> None:
    if earlier and earlier.status == "finished":
        missing = next(file for file in spec.outputs if not file.is_file())
        messages.print(f"{missing} is missing, so it is made again.")
    for other in sorted(spec.folder.parent.glob(f"{key.name_without_code(spec)}*/{SPEC}")):
        if other.parent != spec.folder:
            name = other.parent.name
            messages.print(
                f"The code has changed since {name}. That run is kept and not used; to use it or "
                f"carry on with it, add --resume {name}"
            )
