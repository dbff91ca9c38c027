"""The runs behind a gate. They are done afresh, so no change ever gets an old result."""

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from repro.backend.run_files import PREDICTIONS, WEIGHTS
from repro.backend.spec import Action, RunSpec
from repro.data.fingerprint import annotations_fingerprint, fingerprint_of_format_1
from repro.data.scenes import generated_scenes
from repro.data.split import Detections, Split
from repro.harness.gate.reference import (
    FORMAT,
    BoxSet,
    Measurement,
    Part,
    Reference,
    Scored,
    Task,
    code_digests,
    commit,
)
from repro.harness.gate.settings import ROWS, with_gate_profile
from repro.harness.result_files import ScoredResults
from repro.metrics.recall import Scores
from repro.metrics.summary import summarise
from repro.runs.implementations import implementation
from repro.runs.launcher import run_all
from repro.runs.planner import Planner
from repro.settings.recipe import Recipe
from repro.settings.request import Request

KEPT_BOXES = 100  # of each image, to show what moved
_PRETRAINING = 15  # times a seed's steps, for a recipe that has no ImageNet weights
_PRETRAINING_SEED = 1000  # above every other
_LAST_LAYERS = (".objectness.", ".offsets.", ".classes.")
_NOT_RECORDED = (
    "device",
    "nproc",
    "compile",
    "out",
    "typed",
    "trust_code",
)  # they belong to the machine

type Specs = dict[Part, RunSpec]


class Trial:
    def __init__(self, request: Request, task: Task, impl: str, scratch: Path) -> None:
        self.request = with_gate_profile(request)
        self.task = task
        self.impl = impl
        self.scratch = scratch
        implementation(impl).check_installed()
        data = request.data if request.names_data else generated_scenes(times=4)
        self.planner = Planner(
            replace(self.request, data=data, out=scratch, checkpoint_seconds=1e9), [ROWS[task]]
        )
        self.recipe = self.planner.recipe(ROWS[task])
        self.val = self.planner.dataset.val
        self.data = self.planner.dataset.name if request.names_data else "generated scenes"
        self.main_part: Part = "detector" if task == "faster" else "rpn"

    def fingerprint(self, reference_format: int = FORMAT) -> str:
        """Of the data, as a reference of that format holds it."""
        dataset = self.planner.dataset
        if not self.request.names_data:  # another CPU may draw the scenes a shade differently
            return annotations_fingerprint(dataset.train, dataset.val)
        if reference_format == 1:
            return fingerprint_of_format_1(dataset.train, dataset.val)
        return dataset.fingerprint

    def train_fixed_weights(self) -> Path:
        times = _PRETRAINING if self.recipe.backbone.weights == "random" else 1
        recipe = self.recipe.with_training(steps=times * self.recipe.train.steps)
        spec = self._spec(
            "train", recipe, "pretraining", "the fixed weights", seed=_PRETRAINING_SEED
        )
        run_all([spec])
        return self._halved_copy(spec.folder / WEIGHTS, "fixed", without=())

    def measure_fixed(self, weights: Path) -> tuple[Measurement, dict[str, bool]]:
        """Also, for each tensor of an ImageNet file, whether training starts from it."""
        label = "the fixed weights"
        specs = self._scoring(label, "fixed", weights)
        box_sets: dict[BoxSet, Part] = {"fixed": self.main_part}
        if self.recipe.has_roi_head:
            other = "align" if self.recipe.roi.pooling == "max" else "max"
            recipe = _changed(self.recipe, "roi", pooling=other)
            specs["other_pooling"] = self._spec(
                "predict", recipe, "fixed-pooling", label, start_from=weights
            )
            box_sets["other_pooling"] = "other_pooling"
        loading, read_loaded = self._imagenet_probe(weights)
        outcomes = run_all([*specs.values(), loading])

        reference = Reference(
            kind="model",
            task=self.task,
            data=self.data,
            data_fingerprint=self.fingerprint(),
            commit=commit(),
            impl=self.impl,
            precision=self.request.precision,
            flags=self._flags(),
            recipe=self.recipe.model_dump(mode="json"),
            environment=outcomes[0].environment,
            fixed=self._scored(specs),
            code=code_digests(self.impl),
        )
        boxes = {name: _boxes(specs[part]).best(KEPT_BOXES) for name, part in box_sets.items()}
        return Measurement(reference, boxes, weights), read_loaded()

    def with_seeds(self, measured: Measurement, count: int) -> Measurement:
        """Without ImageNet weights, a seed starts from the fixed ones, less the last layers."""
        assert measured.weights is not None
        start = None
        if self.recipe.backbone.weights == "random":
            start = self._halved_copy(measured.weights, "start", without=_LAST_LAYERS)
        per_seed = []
        for seed in range(count):
            name = f"seed{seed}"
            label = f"seed {seed + 1} of {count}"
            training = self._spec("train", self.recipe, name, label, seed=seed, start_from=start)
            # Training ends by predicting, which leaves only a detector's RPN to run.
            scoring = self._scoring(label, name, training.folder / WEIGHTS)
            per_seed.append(scoring | {self.main_part: training})
        run_all([spec for specs in per_seed for spec in specs.values()])

        first_seed = _boxes(per_seed[0][self.main_part]).best(KEPT_BOXES)
        measured = measured._replace(boxes=measured.boxes | {"first_seed": first_seed})
        return measured.but(seeds=[self._scored(specs) for specs in per_seed])

    def _imagenet_probe(self, weights: Path) -> tuple[RunSpec, Callable[[], dict[str, bool]]]:
        """One step that learns nothing, with the fixed backbone standing in for ImageNet's.

        The gate's own recipe downloads nothing, so none of its other runs loads such a file.
        """
        file = self.scratch / "imagenet.safetensors"
        backbone = {
            name: values.astype(np.float32)
            for name, values in load_file(weights).items()
            if name.startswith(("backbone.", "roi_head.layer4."))
        }
        save_file({name.partition(".")[2]: values for name, values in backbone.items()}, file)
        recipe = _changed(self.recipe, "backbone", weights=str(file))
        if recipe.backbone.is_users:  # it does not load such a file, so only its step is tried
            recipe, backbone = self.recipe, {}
        recipe = _changed(
            recipe, "train", steps=1, batch=recipe.train.images_per_loss, rate=1e-20, fine_tune=None
        )
        spec = self._spec(
            "train",
            recipe,
            "imagenet",
            "loading ImageNet weights",
            seed=_PRETRAINING_SEED + 1,
            val_split=self.val.subset(np.arange(1)).stored_in(self.scratch, "first-image"),
            compiled=False,
        )

        def read_loaded() -> dict[str, bool]:
            trained = load_file(spec.folder / WEIGHTS)
            shared = [name for name in backbone if name in trained]
            return {name: np.allclose(trained[name], backbone[name]) for name in shared}

        return spec, read_loaded

    def _scoring(self, label: str, name: str, weights: Path) -> Specs:
        """The model's predictions and, for a detector, its RPN's too."""
        specs = {
            self.main_part: self._spec("predict", self.recipe, name, label, start_from=weights)
        }
        if self.recipe.has_roi_head:
            rpn = self.recipe.model_copy(update={"task": "rpn"})
            specs["rpn"] = self._spec("predict", rpn, f"{name}-rpn", label, start_from=weights)
        return specs

    def _spec(self, action: Action, recipe: Recipe, name: str, label: str, **more: Any) -> RunSpec:
        more = {field: value for field, value in more.items() if value is not None}
        return self.planner.spec(
            self.impl, action, recipe, self.scratch / name, label=label, **more
        )

    def _scored(self, specs: Specs) -> Scored:
        return _scored(self.val, {part: _boxes(spec) for part, spec in specs.items()})

    def _flags(self) -> dict[str, Any]:
        """Those that a check must repeat."""
        usual = Request()
        flags = {}
        for name in (field.name for field in fields(Request) if field.name not in _NOT_RECORDED):
            value = getattr(self.request, name)
            if value != getattr(usual, name) or name in self.request.typed:
                names_file = name in ("recipe", "anchors") and Path(value).is_file()
                flags[name] = Path(value) if names_file else value
        return flags

    def _halved_copy(self, weights: Path, name: str, without: tuple[str, ...]) -> Path:
        """In half precision, to halve what is stored."""
        copy = self.scratch / f"{name}.safetensors"
        kept = {
            key: values.astype(np.float16) if values.ndim > 1 else values
            for key, values in load_file(weights).items()
            if not any(layer in key for layer in without)
        }
        with safe_open(weights, "np") as file:
            save_file(kept, copy, file.metadata())
        return copy


def measure_results(results: ScoredResults, data: str, task: Task) -> Measurement:
    part: Part = "rpn" if task == "rpn" else "detector"
    reference = Reference(
        kind="results",
        task=task,
        data=data,
        data_fingerprint=annotations_fingerprint(results.truth),
        commit=commit(Path.cwd()),
        fixed=_scored(results.truth, {part: results.detections}),
    )
    return Measurement(reference, {"fixed": results.detections})


def _scored(truth: Split, boxes: dict[Part, Detections]) -> Scored:
    scored: dict[str, Scores] = {}
    for part, found in boxes.items():
        summary = summarise(truth, found, proposals=part == "rpn")
        kind = "AR" if part == "rpn" else "AP"
        scores = {name: score for name, score in summary.scores.items() if name.startswith(kind)}
        scored[part] = _rounded(scores)
        if part == "detector":
            scored["per_class"] = _rounded(dict(summary.per_class))
    return Scored(**scored)


def _rounded(scores: Scores) -> Scores:
    return {name: None if score is None else round(score, 6) for name, score in scores.items()}


def _boxes(spec: RunSpec) -> Detections:
    return Detections.load(spec.folder / PREDICTIONS)


def _changed(recipe: Recipe, section: str, **settings: Any) -> Recipe:
    return recipe.model_copy(update={section: getattr(recipe, section).model_copy(update=settings)})
