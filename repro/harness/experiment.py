"""One command's choices, and the runs that follow from them: which depend on which, and which are done."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from repro.data.dataset import SAME_SPLITS, open_dataset
from repro.data.proposals import scattered_boxes, write_proposals
from repro.data.split import Detections
from repro.errors import InputError, RunError
from repro.files import digest, file_digest
from repro.harness.options import Options
from repro.metrics.summary import Summary, scorer_version, summarise
from repro.recipe import Recipe
from repro.runs.imagenet import backbone_file
from repro.runs.implementations import implementation
from repro.runs.job import JOB, PREDICTIONS, WEIGHTS, Action, Job, Timing, proposals_file
from repro.runs.launcher import KeptWorker, Launch, launch
from repro.runs.progress import duration, messages
from repro.runs.record import Context, Record, read_log, read_record


@dataclass(frozen=True)
class Run:
    row: str
    job: Job
    folder: Path
    spec: str  # hashes what was asked for
    code: str  # hashes the code that answers it
    needs: tuple["Run", ...] = ()

    @property
    def label(self) -> str:
        what = f"proposals of {self.row}" if self.job.action == "propose" else f"row {self.row}"
        return f"{what}, {implementation(self.job.impl).title}, seed {self.job.seed}"

    def finished(self) -> Record | None:
        record = read_record(self.folder)
        return record if record and record.status == "finished" else None

    def with_needs(self) -> Iterator["Run"]:
        for needed in self.needs:
            yield from needed.with_needs()
        yield self


class Experiment:
    def __init__(self, options: Options, rows: Sequence[str]) -> None:
        """Checks the settings of `rows`, the device and the data, before any long work."""
        self.options, self.catalog = options, options.catalog()
        inputs = [self.catalog.recipe(row).input for row in rows]
        if len({(one.train_images, one.val_images) for one in inputs}) > 1:
            raise InputError("Rows that run together must agree on input.train_images and input.val_images.")
        self.device = options.chosen_device()
        self.dataset = dataset = open_dataset(options.source, inputs[0])
        self.data_name = dataset.name.removesuffix(SAME_SPLITS) if options.source.is_given else "generated"
        catalog = self.catalog
        usual_out = Path("outputs", f"{self.data_name}-{catalog.recipe_name}-{catalog.profile_name}")
        self.out = (options.out or usual_out).resolve()
        self.splits = {name: split.stored_in(self.out / "data", name) for name, split in dataset.splits.items()}
        self.context = Context(
            recipe=catalog.recipe_name,
            profile=catalog.profile_name,
            changes=catalog.changes,
            base_recipe=catalog.base_name,
            departures={name: why for name, why in catalog.base.departures.items() if name not in catalog.changes},
            data=dataset.name,
            data_fingerprint=dataset.fingerprint,
            train_images=len(dataset.train),
            val_images=len(dataset.val),
            comparable=dataset.is_coco and catalog.is_whole_protocol,
            device=self.device,
            precision=options.precision,
        )
        self._file_digest, self._backbone_file = cache(file_digest), cache(backbone_file)
        self._code_digest = cache(lambda impl: implementation(impl).code_digest())
        self._failed: set[Path] = set()
        if options.tensorboard and not util.find_spec("tensorboard"):
            raise InputError("--tensorboard needs TensorBoard: pip install tensorboard")

    def compiles(self, recipe: Recipe) -> bool:
        """Each canvas is compiled once, which only a long run on a GPU earns back."""
        if self.options.compile == "on" and recipe.input.canvas_aspects is None:
            raise InputError("--compile on needs a few fixed canvases: --set input.canvas_aspects=[1,1.3333,1.5]")
        pays = self.device != "cpu" and recipe.input.canvas_aspects is not None and recipe.train.steps >= 10_000
        return {"on": True, "off": False, "auto": pays}[self.options.compile]

    def job(
        self, impl: str, action: Action, recipe: Recipe, seed: int, timing: Timing | None = None, **more: Any
    ) -> Job:
        implementation(impl, only_timed=bool(timing)).caveat(recipe)
        settings: dict[str, Any] = {
            "device": self.device,
            "precision": self.options.precision,
            "checkpoint_seconds": self.options.checkpoint_seconds,
            "train_split": self.splits["train"],
            "val_split": self.splits["val"],
            "imagenet": self._backbone_file(recipe.backbone),
            "nproc": self.options.ranks,
            "compiled": action == "train" and self.compiles(recipe),
            "tensorboard": self.options.tensorboard,
        }
        return Job(impl=impl, action=action, recipe=recipe, seed=seed, timing=timing, **settings | more)

    def run(self, row_name: str, impl: str, seed: int) -> Run:
        """The run that answers a row, with those that it needs. Nothing is started."""
        row = self.catalog.row(row_name)
        if row.same_as:
            return self.run(row.same_as, impl, seed)
        needs: list[Run] = []
        links: dict[str, Any] = {}
        if row.start_from:
            needs.append(self.run(row.start_from, impl, seed))
            links["start_from"] = needs[-1].folder / WEIGHTS
        if row.proposals_from:
            rpn = self.run(row.proposals_from, impl, seed)
            propose = self.job(impl, "propose", rpn.job.recipe, seed, start_from=rpn.folder / WEIGHTS)
            needs.append(self._named(rpn.row, propose, [rpn]))
            links["proposals"] = needs[-1].folder
        return self._named(row_name, self.job(impl, "train", self.catalog.recipe(row_name), seed, **links), needs)

    def write_stand_in_proposals(self, recipe: Recipe, folder: Path) -> None:
        """Lets a Fast R-CNN be checked or timed without training an RPN first."""
        count = max(recipe.rpn.train_proposals, recipe.rpn.test_proposals)
        for name, split in self.dataset.splits.items():
            boxes = (scattered_boxes(split, image, count) for image in range(len(split)))
            write_proposals(proposals_file(folder, name), split, boxes, count)

    def announce(self, runs: Sequence[Run]) -> None:
        """Say what is about to happen, and refuse what cannot."""
        every = {run.folder: run for wanted in runs for run in wanted.with_needs()}
        if strangers := set(self.options.resume) - {folder.name for folder in every if folder.exists()}:
            raise InputError(f"--resume {min(strangers)}: {self.out / 'runs'} has no such run of these settings.")
        pending = [run for run in every.values() if not run.finished()]
        for impl in {run.job.impl for run in pending}:
            implementation(impl).check_installed()
        context = self.context
        messages.print(
            f"Profile {context.profile}, recipe {context.recipe}, on {context.data} "
            f"({context.train_images} training and {context.val_images} validation images), {context.device}."
        )
        for note in self.dataset.notes:
            messages.print(note)
        expected = f", about {duration(sum(map(self._expected_seconds, pending)))} on two CPU cores" * bool(pending)
        messages.print(f"{len(pending)} runs to do{expected}; {len(every) - len(pending)} finished ones are reused.")
        for groups in {run.job.recipe.train.groups for run in pending if run.job.recipe.train.groups % run.job.nproc}:
            messages.print(
                f"A step has {groups} groups of images, which {self.options.ranks} ranks cannot share evenly."
            )
        if context.profile != "full":
            messages.print("For the paper's scale, add --profile full --data COCO_FOLDER on a machine with GPUs.")

    def complete(self, run: Run, worker: KeptWorker | None = None) -> Record:
        """The record of `run`, which is done first if need be, after the runs that it needs."""
        if run.folder in self._failed:  # several rows may need it, and it would only fail again
            raise RunError(f"{run.label} has failed.")
        if not run.finished():
            for needed in run.needs:
                self.complete(needed, worker)
        run.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(run.folder / "lock")
        try:
            lock.acquire(blocking=False)
            lock.release()
        except Timeout:
            messages.print(f"Waiting for another command, which is working on {run.label}.")
        with lock:
            record = run.finished() or self._execute(run, worker)
            if record.summary and record.summary.scorer != scorer_version(self.options.scorer):
                record = record.model_copy(update={"summary": self._score(run)})
                record.save(run.folder)
        return record

    def _execute(self, run: Run, worker: KeptWorker | None) -> Record:
        for older in sorted(run.folder.parent.glob(f"*-{run.spec}-*/{JOB}")):
            if older.parent != run.folder and older.parent.name.startswith(f"{run.row}-"):
                messages.print(
                    f"The code has changed since {older.parent.name}. That run is kept and not used; "
                    f"to use it or carry on with it, add --resume {older.parent.name}"
                )
        [outcome] = launch([Launch(run.label, run.job, run.folder)], worker)
        has_predictions = not outcome.error and run.job.action == "train"
        own_row = self.catalog.custom.rows.get(run.row)
        record = Record(
            status="failed" if outcome.error else "finished",
            error=outcome.error,
            name=run.folder.name,
            row=run.row,
            impl=run.job.impl,
            action=run.job.action,
            seed=run.job.seed,
            settings=run.job.recipe.model_dump(mode="json"),
            context=self.context,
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
        found, proposals = Detections.load(run.folder / PREDICTIONS), not run.job.recipe.has_roi_head
        return summarise(self.dataset.val, found, proposals=proposals, scorer=self.options.scorer)

    def _named(self, row: str, job: Job, needs: Sequence[Run]) -> Run:
        # An RPN does not depend on the RoI settings, nor any run on where its weight file lies.
        ignored: dict[str, Any] = {"backbone": {"weights"}} | ({} if job.recipe.has_roi_head else {"roi": True})
        spec = digest(
            [
                job.recipe.model_dump(mode="json", exclude=ignored, exclude_defaults=True),
                job.imagenet and self._file_digest(job.imagenet),
                self.dataset.fingerprint,
                [job.impl, job.action, job.seed, job.precision, job.device.partition(":")[0]],
                [needed.spec for needed in needs],
            ]
        )
        stem = f"{row}{'-proposals' * (job.action == 'propose')}-{job.impl}-seed{job.seed}-{spec}-"
        code = digest([self._code_digest(job.impl), [needed.code for needed in needs]])
        code = next((name.removeprefix(stem) for name in self.options.resume if name.startswith(stem)), code)
        return Run(row, job, self.out / "runs" / (stem + code), spec, code, tuple(needs))

    def _expected_seconds(self, run: Run) -> float:
        recipe = run.job.recipe
        per_step = self.catalog.profile.seconds_per_step[recipe.task]
        images = len(self.dataset.val) + len(self.dataset.train) * (run.job.action == "propose")
        steps = recipe.train.steps * (run.job.action == "train")
        return 1 + per_step * (steps + images / recipe.train.batch)
