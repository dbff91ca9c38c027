"""How fast does each implementation train? They take turns, so that a busy spell falls on all alike."""

import re
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from repro.data.scenes import generated_scenes
from repro.errors import InputError, unknown
from repro.files import write_text
from repro.harness.experiment import Experiment
from repro.harness.options import Options
from repro.report.grid import Grid
from repro.runs.implementations import implementation
from repro.runs.launcher import Launch, launch, messages
from repro.runs.record import read_log

CONTENDERS = {"repro": ("repro", True), "mmdet-stock": ("mmdet", False), "mmdet-tuned": ("mmdet", True)}
ROWS = {"rpn": "1c", "fast": "2c", "faster": "joint"}
WARM_UP_STEPS = 3


class Workload(NamedTuple):
    task: str
    shape: str | None
    batch: int
    steps: int
    repeats: int


@dataclass(frozen=True)
class Throughput:
    description: str
    precision: str
    rates: dict[str, list[float]]  # images per second in each repeat

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {
                "impl": impl,
                "precision": self.precision,
                "images_per_s": statistics.median(rates),
                "repeats": rates,
            }
            for impl, rates in self.rates.items()
        ]

    def as_grid(self) -> Grid:
        lines = []
        for impl, rates in self.rates.items():
            rate = statistics.median(rates)
            lead = f"{statistics.median(self.rates['repro']) / rate:.2f}x" if "repro" in self.rates else ""
            lines.append([impl, f"{rate:.3f}", f"{min(rates):.3f} to {max(rates):.3f}", lead])
        header = ["implementation", "images/s", "range of repeats", "our lead"]
        return Grid("Training throughput, measured", header, [lines], [self.description], range(1, 4))


def measure(options: Options, workload: Workload, impls: Sequence[str]) -> Throughput:
    for impl in impls:
        if impl not in CONTENDERS:
            raise unknown("implementation", impl, CONTENDERS)
        implementation(CONTENDERS[impl][0]).check_installed()
    with tempfile.TemporaryDirectory(prefix="fpn-repro-throughput-") as scratch:
        experiment = Experiment(_timing_options(options, workload, Path(scratch)), [ROWS[workload.task]])
        recipe = experiment.catalog.recipe(ROWS[workload.task])
        proposals = experiment.out if recipe.task == "fast" else None
        if proposals:
            experiment.write_stand_in_proposals(recipe, proposals)
        rates: dict[str, list[float]] = {impl: [] for impl in impls}
        for repeat in range(workload.repeats):
            for impl in rates:
                side, tuned = CONTENDERS[impl]
                job = experiment.job(side, "time", recipe, repeat, tuned=tuned, proposals=proposals)
                folder = experiment.out / f"{impl}-{repeat}"
                [outcome] = launch([Launch(f"{impl}, repeat {repeat + 1}", job, folder)])
                outcome.check(impl)
                seconds = sum(entry["seconds"] for entry in read_log(folder)[WARM_UP_STEPS:])
                rates[impl].append(workload.batch * workload.steps / seconds)
                messages.print(f"{impl}, repeat {repeat + 1}: {rates[impl][-1]:.3f} images/s")

    images = f"generated scenes of {workload.shape}" if workload.shape else experiment.dataset.name
    description = (
        f"Task {workload.task}, ResNet-{recipe.backbone.depth}, {workload.batch} images a step of {images}, "
        f"{options.precision}, {outcome.environment['hardware']}. Loading included; median of {workload.repeats} "
        f"repeats of {workload.steps} steps, each after {WARM_UP_STEPS} of warm-up."
    )
    result = Throughput(description, options.precision, rates)
    if options.out:
        write_text(options.out / f"throughput-{workload.task}-{options.precision}.md", result.as_grid().markdown())
    return result


def _timing_options(options: Options, workload: Workload, scratch: Path) -> Options:
    settings = [f"train.steps={WARM_UP_STEPS + workload.steps}", f"train.batch={workload.batch}"]
    settings += ["train.rate=0.0001", "input.train_images=512", "input.val_images=16"]
    settings += ["train.images_per_loss=1"] * (workload.batch % 2)
    if workload.shape:
        sides = re.fullmatch(r"(\d{2,4})x(\d{2,4})", workload.shape)
        if not sides or options.data or not all(32 <= int(side) <= 8192 for side in sides.groups()):
            raise InputError("--shape is HEIGHTxWIDTH, such as 800x1344, from 32 to 8192, and excludes --data.")
        size = int(sides[1]), int(sides[2])
        settings += [f"input.short_side={min(size)}", f"input.long_side={max(size)}"]
        options = replace(options, data=generated_scenes(size))
    return replace(options, overrides=[*settings, *options.overrides], out=scratch, checkpoint_seconds=1e9)
