"""One command's choices, and the runs that follow from them: what each is called, and which it needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any

from repro.data.dataset import SAME_SPLITS, open_dataset
from repro.data.proposals import scattered_boxes, write_proposals
from repro.errors import InputError
from repro.files import digest, file_digest
from repro.runs import cluster
from repro.runs.environment import choose_device
from repro.runs.imagenet import backbone_file
from repro.runs.implementations import implementation
from repro.runs.job import WEIGHTS, Action, Job, Timing, proposals_file
from repro.runs.record import Context, Record, read_record
from repro.settings.recipe import Recipe
from repro.settings.request import Request


@dataclass(frozen=True)
class Run:
    row: str
    job: Job
    folder: Path
    spec: str  # hashes what was asked for
    code: str  # hashes the code that answers it
    needs: tuple[Run, ...] = ()

    @property
    def label(self) -> str:
        what = f"proposals of {self.row}" if self.job.action == "propose" else f"row {self.row}"
        return f"{what}, {implementation(self.job.impl).title}, seed {self.job.seed}"

    def finished(self) -> Record | None:
        record = read_record(self.folder)
        return record if record and record.status == "finished" else None

    def with_needs(self) -> Iterator[Run]:
        for needed in self.needs:
            yield from needed.with_needs()
        yield self


class Experiment:
    def __init__(self, request: Request, rows: Sequence[str]) -> None:
        """Checks the settings of `rows`, the device and the data, before any long work."""
        self.request, self.catalog = request, request.catalog()
        inputs = [self.catalog.recipe(row).input for row in rows]
        if len({(one.train_images, one.val_images) for one in inputs}) > 1:
            raise InputError(
                "Rows that run together must agree on input.train_images and input.val_images."
            )
        self.device = choose_device(request.device, request.nproc)
        self.dataset = dataset = open_dataset(request, inputs[0])
        self.data_name = (
            dataset.name.removesuffix(SAME_SPLITS) if request.names_data else "generated"
        )
        catalog = self.catalog
        usual_out = Path(
            "outputs", f"{self.data_name}-{catalog.recipe_name}-{catalog.profile_name}"
        )
        self.out = (request.out or usual_out).resolve()
        self.splits = {
            name: split.stored_in(self.out / "data", name) for name, split in dataset.splits.items()
        }
        self.context = Context(
            recipe=catalog.recipe_name,
            profile=catalog.profile_name,
            changes=catalog.changes,
            base_recipe=catalog.base_name,
            departures={
                name: why
                for name, why in catalog.base.departures.items()
                if name not in catalog.changes
            },
            data=dataset.name,
            data_fingerprint=dataset.fingerprint,
            train_images=len(dataset.train),
            val_images=len(dataset.val),
            comparable=dataset.is_coco and catalog.is_whole_protocol,
            device=self.device,
            precision=request.precision,
        )
        self._file_digest, self._backbone_file = cache(file_digest), cache(backbone_file)
        self._code_digest = cache(lambda impl: implementation(impl).code_digest())
        if request.tensorboard and not util.find_spec("tensorboard"):
            raise InputError("--tensorboard needs TensorBoard: pip install tensorboard")

    def compiles(self, recipe: Recipe) -> bool:
        """Each canvas is compiled once, which only a long run on a GPU earns back."""
        if self.request.compile == "on" and recipe.input.canvas_aspects is None:
            raise InputError(
                "--compile on needs a few fixed canvases: --set input.canvas_aspects=[1,1.3333,1.5]"
            )
        pays = (
            self.device != "cpu"
            and recipe.input.canvas_aspects is not None
            and recipe.train.steps >= 10_000
        )
        return {"on": True, "off": False, "auto": pays}[self.request.compile]

    def job(
        self,
        impl: str,
        action: Action,
        recipe: Recipe,
        seed: int,
        timing: Timing | None = None,
        **more: Any,
    ) -> Job:
        implementation(impl, only_timed=bool(timing)).caveat(recipe)
        settings: dict[str, Any] = {
            "device": self.device,
            "precision": self.request.precision,
            "checkpoint_seconds": self.request.checkpoint_seconds,
            "train_split": self.splits["train"],
            "val_split": self.splits["val"],
            "imagenet": self._backbone_file(recipe.backbone),
            "nproc": cluster.rank_count(self.request.nproc),
            "compiled": action == "train" and self.compiles(recipe),
            "tensorboard": self.request.tensorboard,
        }
        return Job(
            impl=impl, action=action, recipe=recipe, seed=seed, timing=timing, **settings | more
        )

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
            propose = self.job(
                impl, "propose", rpn.job.recipe, seed, start_from=rpn.folder / WEIGHTS
            )
            needs.append(self._named(rpn.row, propose, [rpn]))
            links["proposals"] = needs[-1].folder
        return self._named(
            row_name, self.job(impl, "train", self.catalog.recipe(row_name), seed, **links), needs
        )

    def write_stand_in_proposals(self, recipe: Recipe, folder: Path) -> None:
        """Lets a Fast R-CNN be checked or timed without training an RPN first."""
        count = max(recipe.rpn.train_proposals, recipe.rpn.test_proposals)
        for name, split in self.dataset.splits.items():
            boxes = (scattered_boxes(split, image, count) for image in range(len(split)))
            write_proposals(proposals_file(folder, name), split, boxes, count)

    def _named(self, row: str, job: Job, needs: Sequence[Run]) -> Run:
        # An RPN does not depend on the RoI settings, nor any run on where its weight file lies.
        ignored: dict[str, Any] = {"backbone": {"weights"}} | (
            {} if job.recipe.has_roi_head else {"roi": True}
        )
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
        code = next(
            (name.removeprefix(stem) for name in self.request.resume if name.startswith(stem)), code
        )
        return Run(row, job, self.out / "runs" / (stem + code), spec, code, tuple(needs))
