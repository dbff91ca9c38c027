"""From a request to run specs. Nothing is started here."""

import json
from collections.abc import Sequence
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any

from repro.backend.run_files import WEIGHTS, proposals_file
from repro.backend.spec import Action, RunSpec
from repro.data.dataset import SAME_SPLITS, open_dataset
from repro.data.proposals import scattered_boxes, write_proposals
from repro.errors import InputError
from repro.files import file_digest
from repro.metrics.caps import with_room_for
from repro.runs import cluster, key, preflight
from repro.runs.curve_plan import plan_curve
from repro.runs.environment import choose_device
from repro.runs.feature_folder import FeatureFolder
from repro.runs.imagenet import backbone_file
from repro.runs.implementations import absences, implementation
from repro.runs.record import Place, Setup
from repro.settings import changes
from repro.settings.catalog import built_in_rows
from repro.settings.recipe import Recipe
from repro.settings.request import Request
from repro.user_code.reference import by_content

_STEPS_THAT_REPAY_COMPILING = 10_000


class Planner:
    def __init__(self, request: Request, rows: Sequence[str], device: str | None = None) -> None:
        """Checks the settings of `rows`, the device and the data, before any long work.

        A `device` is one that the runs will find elsewhere.
        """
        self.request = request
        self.catalog = request.catalog()
        inputs = [self.catalog.recipe(row).input for row in rows]
        if len({(settings.train_images, settings.val_images) for settings in inputs}) > 1:
            raise InputError(
                "Rows that run together must agree on input.train_images and input.val_images."
            )
        if request.tensorboard and not util.find_spec("tensorboard"):
            raise InputError("--tensorboard needs TensorBoard: pip install tensorboard")
        self.ranks = cluster.rank_count(request.nproc)
        self.device = device or choose_device(request.device, request.nproc)

        self.dataset = open_dataset(request, inputs[0])
        self.data_name = "generated"
        if request.names_data:
            self.data_name = self.dataset.name.removesuffix(SAME_SPLITS)
        usual_name = f"{self.data_name}-{self.catalog.recipe_name}-{self.catalog.profile_name}"
        self.out = (request.out or Path("outputs", usual_name)).resolve()
        self.split_files = {
            name: split.stored_in(self.out / "data", name)
            for name, split in self.dataset.splits.items()
        }

        self.features = FeatureFolder(request, self.out, self.dataset)

        # Each of these is worked out once for a command.
        self._file_digest = cache(file_digest)
        self._backbone_file = cache(backbone_file)
        self._fine_tuning_file = cache(preflight.fine_tuning_file)
        self._tried: set[object] = set()
        self._code = cache(lambda impl: implementation(impl, only_timed=True).code().digest())

    def recipe(self, row_name: str) -> Recipe:
        """The row's settings, with a schedule in epochs turned into steps over this data."""
        return self.catalog.recipe(row_name).in_steps(len(self.dataset.train))

    def row_spec(self, row_name: str, impl: str, seed: int) -> RunSpec:
        """The kept run that answers a row, with the runs that it needs."""
        row_name = self.catalog.trained_as(row_name)
        row = self.catalog.row(row_name)
        needs: list[RunSpec] = []
        inputs: dict[str, Any] = {}
        if row.start_from:
            earlier = self.row_spec(row.start_from, impl, seed)
            needs.append(earlier)
            inputs["start_from"] = earlier.folder / WEIGHTS
        if row.proposals_from:
            proposals = self._proposals_spec(self.row_spec(row.proposals_from, impl, seed))
            needs.append(proposals)
            inputs["proposals"] = proposals.folder

        recipe = self.recipe(row_name)
        curve = plan_curve(recipe, len(self.dataset.val))
        spec = self.spec(
            impl,
            "train",
            recipe,
            self.out,
            label=f"row {row_name}, {implementation(impl).title}, seed {seed}",
            row=row_name,
            seed=seed,
            needs=needs,
            curve_steps=curve.steps,
            curve_images=curve.images,
            **inputs,
        )
        if self.features.serves(recipe, self.device) and not spec.compiled:
            folder = self.features
            spec = spec.but(feature_cache=folder.path, feature_cache_bytes=folder.most_bytes)
        if ladder := self.request.ladder:
            of_any_length = spec.but(recipe=spec.recipe.with_training(steps=0))
            name = key.name_without_code(of_any_length) + spec.code
            spec = spec.but(branches=ladder / "branches" / name)
        return self._in_its_folder(spec)

    def spec(
        self, impl: str, action: Action, recipe: Recipe, folder: Path, **fields: Any
    ) -> RunSpec:
        """A run of any recipe on the request's data and machine. `fields` replace the spec's."""
        implementation(impl, only_timed="timing" in fields).caveat(recipe)
        if "timing" not in fields:
            recipe = with_room_for(self.dataset.val, recipe, self.catalog.typed_settings())
        imagenet = self._backbone_file(recipe.backbone)
        if recipe.has_users_parts:
            self._check_own_parts(recipe, imagenet)
        from_request = {
            "label": folder.name,
            "code": self._code(impl),
            "user_code": [by_content(reference) for reference in recipe.references],
            "start_from": self._fine_tuning_file(recipe),
            "precision": self.request.precision,
            "device": self.device,
            "classes": self.dataset.train.classes.tolist(),
            "train_split": self.split_files["train"],
            "val_split": self.split_files["val"],
            "data_fingerprint": self.dataset.fingerprint,
            "imagenet": imagenet,
            "imagenet_digest": imagenet and self._file_digest(imagenet),
            "nproc": self.ranks,
            "compiled": action == "train" and self.compiles(recipe),
            "tensorboard": self.request.tensorboard,
            "checkpoint_seconds": self.request.checkpoint_seconds,
        }
        given = {"impl": impl, "action": action, "recipe": recipe, "folder": folder}
        return RunSpec.model_validate(from_request | given | fields)

    def places(self, spec: RunSpec) -> list[Place]:
        """Where a kept run stands in this request's tables. Tables 2, 3 and 5 share a run."""
        if spec.action != "train":
            return []
        catalog = self.catalog
        setup = self._setup(spec)
        overrides = spec.recipe.baselines.get(spec.impl)
        return [
            Place(
                setup=setup,
                table=catalog.table_of(name),
                row=name,
                title=row.title,
                changes=changes.row_changes(catalog, name),
                comparable=self.dataset.is_coco and changes.is_whole_protocol(catalog, name),
                experiment=key.experiment_key(spec),
                code=spec.code,
                against=row.against,
                overrides=json.dumps(overrides, sort_keys=True) if overrides else "",
                absences=absences(spec.recipe),
            )
            for name, row in catalog.rows.items()
            if catalog.trained_as(name) == spec.row and (row.table or name not in built_in_rows())
        ]

    def compiles(self, recipe: Recipe) -> bool:
        """Each canvas is compiled once, which only a long run on a GPU earns back."""
        has_few_canvases = recipe.input.canvas_aspects is not None
        if self.request.compile == "auto":
            is_long = recipe.train.steps >= _STEPS_THAT_REPAY_COMPILING
            return self.device != "cpu" and has_few_canvases and is_long
        if self.request.compile == "on" and not has_few_canvases:
            raise InputError(
                "--compile on needs a few fixed canvases: --set input.canvas_aspects=[1,1.3333,1.5]"
            )
        return self.request.compile == "on"

    def write_stand_in_proposals(self, recipe: Recipe, folder: Path) -> None:
        """Lets a Fast R-CNN be checked or timed without training an RPN first."""
        count = max(recipe.rpn.train_proposals, recipe.rpn.test_proposals)
        for name, split in self.dataset.splits.items():
            boxes = (scattered_boxes(split, image, count) for image in range(len(split)))
            write_proposals(proposals_file(folder, name), split, boxes, count)

    def _check_own_parts(self, recipe: Recipe, imagenet: Path | None) -> None:
        network = recipe.task, recipe.backbone, recipe.pyramid, recipe.rpn, recipe.levels
        if network not in self._tried:
            preflight.check_own_parts(recipe, imagenet)
            self._tried.add(network)

    def _proposals_spec(self, rpn: RunSpec) -> RunSpec:
        spec = rpn.but(
            label=rpn.label.replace("row", "proposals of", count=1),
            action="propose",
            start_from=rpn.folder / WEIGHTS,
            proposals=None,
            needs=(rpn,),
            compiled=False,
            curve_steps=(),
            curve_images=(),
        )
        return self._in_its_folder(spec)

    def _in_its_folder(self, spec: RunSpec) -> RunSpec:
        stem = key.name_without_code(spec)
        resumed = [name for name in self.request.resume if name.startswith(stem)]
        return spec.but(folder=self.out / "runs" / (resumed[0] if resumed else stem + spec.code))

    def _setup(self, spec: RunSpec) -> Setup:
        catalog = self.catalog
        changed = changes.shared_changes(catalog, detectors=spec.recipe.has_roi_head)
        departures = catalog.base.departures
        return Setup(
            key=key.setup_key(catalog, spec),
            recipe=catalog.recipe_name,
            base_recipe=catalog.base_name,
            profile=catalog.profile_name,
            changes=changed,
            departures={name: departures[name] for name in departures if name not in changed},
            data=self.dataset.name,
            data_fingerprint=self.dataset.fingerprint,
            train_images=len(self.dataset.train),
            val_images=len(self.dataset.val),
            device=self.device,
            precision=self.request.precision,
        )
