"""The runs behind a gate. They are always done afresh, so no change of code or environment gets an old result."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from repro.data.fingerprint import annotations_fingerprint
from repro.data.scenes import generated_scenes
from repro.data.split import Detections, Split
from repro.harness.experiment import Experiment
from repro.harness.gate.reference import Measurement, Reference, Scored, Task, code_digests, commit
from repro.harness.result_files import read_scored
from repro.metrics.summary import summarise
from repro.runs.implementations import implementation
from repro.runs.job import PREDICTIONS, WEIGHTS
from repro.runs.launcher import Launch, launch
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
        self.experiment = Experiment(
            replace(request, data=data, out=scratch, checkpoint_seconds=1e9), [_ROWS[task]]
        )
        self.recipe, dataset = self.experiment.catalog.recipe(_ROWS[task]), self.experiment.dataset
        self.val, self.data = dataset.val, dataset.name if own_data else "generated scenes"
        # Another CPU may draw the scenes' pixels a shade differently.
        self.fingerprint = (
            dataset.fingerprint if own_data else annotations_fingerprint(dataset.train, dataset.val)
        )
        self.environment: dict[str, str] = {}

    def train_fixed_weights(self) -> Path:
        steps = self.recipe.train.steps * (
            _PRETRAINING if self.recipe.backbone.weights == "random" else 1
        )
        job = self.experiment.job(
            self.impl, "train", self.recipe.with_training(steps=steps), _PRETRAINING_SEED
        )
        self._do([Launch("the fixed weights", job, self.scratch / "pretraining")])
        return self._copy(self.scratch / "pretraining" / WEIGHTS, "fixed", without=())

    def measure_fixed(self, weights: Path) -> Measurement:
        launches = self._scoring("the fixed weights", self.scratch / "fixed", self.recipe, weights)
        self._do(launches)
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
            data_fingerprint=self.fingerprint,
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
            fixed=self._scored(launches, per_class=True),
            code=code_digests(self.impl),
        )
        found = Detections.load(launches[0].folder / PREDICTIONS)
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
            folder, label = self.scratch / f"seed{seed}", f"seed {seed + 1} of {count}"
            job = self.experiment.job(self.impl, "train", self.recipe, seed, start_from=start)
            per_seed.append(
                [
                    Launch(label, job, folder),
                    *self._scoring(label, folder, self.recipe, folder / WEIGHTS)[1:],
                ]
            )
        self._do([one for launches in per_seed for one in launches])
        return [self._scored(launches, per_class=False) for launches in per_seed]

    def _scoring(self, label: str, folder: Path, recipe: Recipe, weights: Path) -> list[Launch]:
        """The model's predictions and, for a detector, its RPN's too."""
        parts = {folder: recipe}
        if recipe.has_roi_head:
            parts[folder.with_name(f"{folder.name}-rpn")] = recipe.model_copy(
                update={"task": "rpn"}
            )
        jobs = {
            own: self.experiment.job(self.impl, "predict", part, 0, start_from=weights)
            for own, part in parts.items()
        }
        return [Launch(label, job, own) for own, job in jobs.items()]

    def _do(self, launches: list[Launch]) -> None:
        for one, outcome in zip(launches, launch(launches), strict=True):
            outcome.check(one.label)
            self.environment = outcome.environment

    def _scored(self, launches: list[Launch], per_class: bool) -> Scored:
        parts: dict[str, Any] = {}
        for _, job, folder in launches:
            parts |= score(
                self.val,
                Detections.load(folder / PREDICTIONS),
                not job.recipe.has_roi_head,
                per_class,
            )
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
