"""Does kept runs, each once and after those that it needs, and records them."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import numpy as np

from repro.backend.run_files import (
    LEVELS,
    LOG,
    PREDICTIONS,
    RECORD,
    SPEC,
    START_PREDICTIONS,
    WORKER_OUTPUT,
)
from repro.backend.spec import RunSpec
from repro.data.split import Detections
from repro.errors import InputError, RunError
from repro.metrics.summary import Summary, scorer_version, summarise_run
from repro.runs import key, launcher
from repro.runs.environment import obstacle_to_compiling
from repro.runs.estimate import total_time
from repro.runs.implementations import implementation
from repro.runs.locks import working_on
from repro.runs.planner import Planner
from repro.runs.progress import duration, messages
from repro.runs.record import Place, Record, read_log, read_record
from repro.runs.side_by_side import run_side_by_side
from repro.runs.slot import Slot, share_out


def finished_record(spec: RunSpec) -> Record | None:
    """None unless the run has finished, and all that it wrote is still there."""
    record = read_record(spec.folder)
    if record and record.status == "finished" and all(map(Path.is_file, spec.outputs)):
        return record
    return None


class Executor:
    """Use it in a `with` block, at whose end its workers are let go."""

    def __init__(self, planner: Planner, slots: Sequence[Slot] = ()) -> None:
        self.planner = planner
        self._scorer = scorer_version(planner.request.scorer)
        self._slots = slots or share_out(planner.request.jobs, planner.device, planner.ranks)
        self._failures: dict[Path, str] = {}
        self._scoring = threading.Lock()  # pycocotools is silenced for the whole process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for slot in self._slots:
            slot.close()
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
        pending = runs_to_do(specs)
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
        if schedules := _schedules(every.values(), len(dataset.train)):
            messages.print(f"Training takes {schedules}.")
        time = total_time(planner, pending)
        expected = f", about {duration(time.seconds)} {time.basis}" if pending else ""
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
        return self._complete(spec, self._slots[0])

    def complete_all(
        self, specs: Sequence[RunSpec], after_each: Callable[[RunSpec], None]
    ) -> list[str]:
        """Does as many at a time as --jobs says, and returns the failures."""
        pending = runs_to_do(specs)
        store_specs(pending)
        self.give_places(specs)
        run_side_by_side(pending, self._slots, self._attempt, after_each)
        return list(self._failures.values())

    def give_places(self, specs: Sequence[RunSpec]) -> None:
        """Enter those that have finished in this request's tables."""
        for spec in filter(finished_record, specs):
            self.complete(spec)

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

    def _attempt(self, spec: RunSpec, slot: Slot) -> None:
        """One diverging row should not cost the others."""
        try:
            if failed := [needed for needed in spec.needs if needed.folder in self._failures]:
                raise RunError(f"{spec.label}: it needs {failed[0].label}, which has failed.")
            self._complete(spec, slot)
        except RunError as error:
            messages.print(f"Failed: {error}")
            self._failures[spec.folder] = str(error)

    def _complete(self, spec: RunSpec, slot: Slot) -> Record:
        if not finished_record(spec):
            for needed in spec.needs:
                self._complete(needed, slot)
        with working_on(spec, slot):
            if record := finished_record(spec):
                return self._reuse(spec, record)
            return self._execute(spec, slot)

    def _reuse(self, spec: RunSpec, record: Record) -> Record:
        updated = record.model_copy(update={"places": self._places(spec, record)})
        if record.summary and record.summary.scorer != self._scorer:
            updated = updated.model_copy(update={"summary": self._score(spec)})
        if updated != record:
            updated.save(spec.folder)
        return updated

    def _execute(self, spec: RunSpec, slot: Slot) -> Record:
        earlier = read_record(spec.folder)
        _say_why_it_is_not_reused(spec, earlier)
        [outcome] = launcher.launch([self._compiled_if_possible(spec)], slot)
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
        )
        record.save(spec.folder)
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
        levels_file = spec.folder / LEVELS
        with self._scoring:
            return summarise_run(
                self.planner.dataset.val,
                Detections.load(spec.folder / PREDICTIONS),
                spec.curve_images,
                Detections.load(start_file) if start_file.exists() else None,
                proposals=not spec.recipe.has_roi_head,
                scorer=self.planner.request.scorer,
                levels=np.load(levels_file) if levels_file.exists() else None,
            )

    def _compiled_if_possible(self, spec: RunSpec) -> RunSpec:
        """Only the machine that does a run knows, and that may not be the one that planned it."""
        was_not_asked_for = spec.compiled and self.planner.request.compile == "auto"
        if was_not_asked_for and (obstacle := obstacle_to_compiling(spec.device)):
            messages.print(f"{spec.label} is not compiled, and so is slower: {obstacle}.")
            return spec.but(compiled=False)
        return spec


def runs_to_do(specs: Sequence[RunSpec]) -> list[RunSpec]:
    """The unfinished runs behind `specs`, each once and after those that it needs."""
    pending: dict[Path, RunSpec] = {}
    for spec in specs:
        if not finished_record(spec):
            pending |= {run.folder: run for run in [*runs_to_do(spec.needs), spec]}
    return list(pending.values())


def store_specs(specs: Sequence[RunSpec]) -> None:
    """So that `status` also knows the runs that have not begun."""
    for spec in specs:
        if not (spec.folder / SPEC).exists():
            launcher.store_spec(spec)


def has_begun(folder: Path) -> bool:
    return any((folder / name).exists() for name in (WORKER_OUTPUT, LOG, RECORD))


def _schedules(specs: Iterable[RunSpec], train_images: int) -> str:
    lengths = []
    for train in (spec.recipe.train for spec in specs if spec.action == "train"):
        epochs = train.epochs_over(train_images)
        lengths.append(f"{train.steps:,} steps of {train.batch} images ({epochs:.3g} epochs)")
    return " or ".join(dict.fromkeys(lengths))


def _say_why_it_is_not_reused(spec: RunSpec, earlier: Record | None) -> None:
    if earlier and earlier.status == "finished":
        missing = next(file for file in spec.outputs if not file.is_file())
        messages.print(f"{missing} is missing, so it is made again.")
    for other in sorted(spec.folder.parent.glob(f"{key.name_without_code(spec)}*/{SPEC}")):
        if other.parent != spec.folder and has_begun(other.parent):
            name = other.parent.name
            messages.print(
                f"The code has changed since {name}. That run is kept and not used; to use it or "
                f"carry on with it, add --resume {name}"
            )
