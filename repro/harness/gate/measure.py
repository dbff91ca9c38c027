"""The runs behind a gate. They are always done afresh, so no change of code or environment gets an old result."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from repro.backend.run_files import PREDICTIONS, WEIGHTS
from repro.backend.spec import Action, RunSpec
from repro.data.fingerprint import annotations_fingerprint, fingerprint_of_format_1
from repro.data.scenes import generated_scenes
from repro.data.split import Detections, Split
from repro.harness.gate.reference import (
    FORMAT,
    Measurement,
    Reference,
    Scored,
    Task,
    code_digests,
    commit,
)
from repro.harness.result_files import read_scored
from repro.metrics.summary import summarise
from repro.runs.implementations import implementation
from repro.runs.launcher import run_all
from repro.runs.planner import Planner
from repro.settings.recipe import Recipe
from repro.settings.request import Request

KEPT_BOXES = 20  # of each image, to show what moved
_ROWS = {"rpn": "1c", "faster": "joint"}
_PRETRAINING = 15  # times a seed's steps, for a recipe that has no ImageNet weights
_PRETRAINING_SEED = 1000  # above every other
_LAST_LAYERS = (".objectness.", ".offsets.", ".classes.")
_NOT_RECORDED = ("device", "nproc", "compile", "out", "typed")  # they belong to the machine


class Trial:
    def __init__(self, request: Request, task: Task, impl: str, scratch: Path) -> None:
        own_data = request.names_data
        self.request = request = replace(
            request, profile=request.profile or ("quick" if own_data else "gate")
        )
        self.task, self.impl, self.scratch = task, impl, scratch
        implementation(impl).check_installed()
        data = request.data if own_data else generated_scenes(times=4)
        row = _ROWS[task]
        self.planner = Planner(
            replace(request, data=data, out=scratch, checkpoint_seconds=1e9), [row]
        )
        self.recipe = self.planner.catalog.recipe(row)
        self.val = self.planner.dataset.val
        self.data = self.planner.dataset.name if own_data else "generated scenes"
        self.environment: dict[str, str] = {}

    def fingerprint(self, reference_format: int = FORMAT) -> str:
        """Of the data, as a reference of that format holds it."""
        dataset = self.planner.dataset
        if not self.request.names_data:  # another CPU may draw the scenes a shade differently
            return annotations_fingerprint(dataset.train, dataset.val)
        if reference_format == 1:
            return fingerprint_of_format_1(dataset.train, dataset.val)
        return dataset.fingerprint

    def train_fixed_weights(self) -> Path:
        steps = self.recipe.train.steps * (
            _PRETRAINING if self.recipe.backbone.weights == "random" else 1
        )
        recipe = self.recipe.with_training(steps=steps)
        spec = self._spec(
            "train", recipe, "pretraining", "the fixed weights", seed=_PRETRAINING_SEED
        )
        self._do([spec])
        return self._copy(spec.folder / WEIGHTS, "fixed", without=())

    def measure_fixed(self, weights: Path) -> Measurement:
        specs = self._scoring("the fixed weights", "fixed", weights)
        self._do(specs)
        usual = Request()
        flags = {
            one.name: getattr(self.request, one.name)
            for one in fields(Request)
            if one.name not in _NOT_RECORDED
        }
        reference = Reference(
            kind="model",
            task=self.task,
            data=self.data,
            data_fingerprint=self.fingerprint(),
            commit=commit(),
            impl=self.impl,
            precision=self.request.precision,
            flags={
                name: _as_flag(name, value)
                for name, value in flags.items()
                if value != getattr(usual, name)
            },
            recipe=self.recipe.model_dump(mode="json"),
            environment=self.environment,
            fixed=self._scored(specs, per_class=True),
            code=code_digests(self.impl),
        )
        found = Detections.load(specs[0].folder / PREDICTIONS)
        return Measurement(reference, found.best(KEPT_BOXES), weights)

    def measure_seeds(self, weights: Path, count: int) -> list[Scored]:
        """With no ImageNet weights to start from, a seed starts from the fixed ones, less each head's last layers."""
        start = (
            self._copy(weights, "start", without=_LAST_LAYERS)
            if self.recipe.backbone.weights == "random"
            else None
        )
        per_seed = []
        for seed in range(count):
            name, label = f"seed{seed}", f"seed {seed + 1} of {count}"
            training = self._spec("train", self.recipe, name, label, seed=seed, start_from=start)
            # Training predicts with the whole model, which leaves only a detector's RPN to score.
            per_seed.append([training, *self._scoring(label, name, training.folder / WEIGHTS)[1:]])
        self._do([spec for specs in per_seed for spec in specs])
        return [self._scored(specs, per_class=False) for specs in per_seed]

    def _scoring(self, label: str, name: str, weights: Path) -> list[RunSpec]:
        """The model's predictions and, for a detector, its RPN's too."""
        specs = [self._spec("predict", self.recipe, name, label, start_from=weights)]
        if self.recipe.has_roi_head:
            rpn = self.recipe.model_copy(update={"task": "rpn"})
            specs.append(self._spec("predict", rpn, f"{name}-rpn", label, start_from=weights))
        return specs

    def _spec(self, action: Action, recipe: Recipe, name: str, label: str, **more: Any) -> RunSpec:
        return self.planner.spec(
            self.impl, action, recipe, self.scratch / name, label=label, **more
        )

    def _do(self, specs: list[RunSpec]) -> None:
        self.environment = run_all(specs)[-1].environment

    def _scored(self, specs: list[RunSpec], per_class: bool) -> Scored:
        parts: dict[str, Any] = {}
        for spec in specs:
            detections = Detections.load(spec.folder / PREDICTIONS)
            parts |= score(self.val, detections, not spec.recipe.has_roi_head, per_class)
        return Scored(**parts)

    def _copy(self, weights: Path, name: str, without: tuple[str, ...]) -> Path:
        """In half precision, to halve what is stored."""
        with safe_open(weights, "np") as file:
            kept = {
                key: file.get_tensor(key)
                for key in file.offset_keys()
                if not any(one in key for one in without)
            }
            halved = {
                key: one.astype(np.float16) if one.ndim > 1 else one for key, one in kept.items()
            }
            save_file(halved, path := self.scratch / f"{name}.safetensors", file.metadata())
        return path


def measure_results(truth: Path, results: Path, task: Task) -> tuple[Measurement, Split]:
    scored = read_scored(truth, results, proposals=task == "rpn")
    split, found = scored.truth, scored.detections
    reference = Reference(
        kind="results",
        task=task,
        data=truth.name,
        data_fingerprint=annotations_fingerprint(split),
        commit=commit(Path.cwd()),
        fixed=Scored(**score(split, found, task == "rpn", per_class=True)),
    )
    return Measurement(reference, found), split


def score(truth: Split, found: Detections, proposals: bool, per_class: bool) -> dict[str, Any]:
    summary = summarise(truth, found, proposals=proposals)
    scores = {
        name: one and round(one, 6)
        for name, one in summary.scores.items()
        if proposals or name.startswith("AP")
    }
    classes = {name: one and round(one, 6) for name, one in summary.per_class if per_class}
    return {"rpn": scores} if proposals else {"detector": scores, "per_class": classes}


def _as_flag(name: str, value: Any) -> Any:
    return Path(value) if name in ("recipe", "anchors") and Path(value).is_file() else value
