"""Times implementations on one workload. They take turns, so that a busy spell falls on all alike."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from baselines.mmdetection.build_operators import library_file
from repro.data.plan import Plan, prediction_view
from repro.data.scenes import generated_scenes
from repro.errors import InputError, UnsupportedError, unknown
from repro.harness.experiment import Experiment
from repro.report.speeds import Speed
from repro.runs import cluster
from repro.runs.implementations import implementation
from repro.runs.job import Timing
from repro.runs.launcher import Launch, launch
from repro.runs.progress import messages
from repro.runs.record import read_log
from repro.settings.recipe import Recipe
from repro.settings.request import Request, Workload

CONTENDERS = {
    "repro": ("repro", "tuned"),
    "mmdet-stock": ("mmdet", "stock"),
    "mmdet-tuned": ("mmdet", "tuned"),
    "mmdet-compiled-ops": ("mmdet", "compiled-ops"),
    "torchvision": ("torchvision", "tuned"),
}
ROWS = {"rpn": "1c", "fast": "2c", "faster": "joint"}
WARM_UP_STEPS = 2
_WARM_UPS_PER_SHAPE = 3  # to compile, to run once, and to record a CUDA graph


class Benchmark:
    def __init__(
        self, request: Request, workload: Workload, per_device: int, scratch: Path
    ) -> None:
        self.workload, self.per_device, self.scratch = workload, per_device, scratch
        self.experiment = Experiment(
            _timing_options(request, workload, per_device, scratch), [ROWS[workload.task]]
        )
        self.recipe = self.experiment.catalog.recipe(ROWS[workload.task])
        # Judged on the whole schedule, so that what is timed is what a real run would do.
        self.compiled = not workload.inference and self.experiment.compiles(
            request.catalog().recipe(ROWS[workload.task])
        )
        self.steps = workload.steps or (3 if self.experiment.device == "cpu" else 100)
        self.model = (
            f"ResNet-{self.recipe.backbone.depth} at short side {self.recipe.input.short_side}"
        )
        self.images = (
            f"generated scenes of {workload.shape}"
            if workload.shape
            else self.experiment.dataset.name
        )
        self.images += f" with {workload.objects} objects each" * bool(workload.objects)
        self.environment: dict[str, str] = {}
        self.canvases: set[tuple[int, int]] = set()
        if self.recipe.task == "fast":
            self.experiment.write_stand_in_proposals(self.recipe, scratch)

    def checked(self, impls: Sequence[str]) -> list[str]:
        for impl in impls:
            if impl not in CONTENDERS:
                raise unknown("implementation", impl, CONTENDERS)
        if "mmdet-compiled-ops" in impls and not library_file().exists():
            raise InputError("mmcv's operators are not built. Run `tox -e mmcv-ops`.")
        chosen = list(dict.fromkeys(impls)) or [
            "repro",
            "mmdet-stock",
            "mmdet-tuned",
            *self._also_applies(),
        ]
        for impl in chosen:
            side = implementation(CONTENDERS[impl][0], only_timed=True)
            side.check_installed()
            side.caveat(self.recipe)
        return chosen

    def run(self, impls: Sequence[str], devices: int, repeats: int) -> list[Speed]:
        speeds = [Speed(impl, devices) for impl in impls]
        for repeat in range(repeats):
            for speed in speeds:
                self._time(speed, repeat)
                messages.print(
                    f"{speed.impl} on {devices}, repeat {repeat + 1}: {speed.repeats[-1]:.3g} images/s"
                )
        # The peak is the machine's, and a busy spell can only lower a probe of it.
        peak = max(speed.peak_flops_per_s for speed in speeds)
        return [replace(speed, peak_flops_per_s=peak) for speed in speeds]

    def method(self, batch: int) -> list[str]:
        weights = (
            self.workload.weights or f"{self.recipe.backbone.weights} backbone, untrained heads"
        )
        return [
            f"Recipe {self.experiment.context.recipe}, {self.model} ({weights}), "
            f"{batch} a step of {self.images}; {self.environment['hardware']}.",
            f"End to end, on the slowest rank. Median of {self.workload.repeats} interleaved repeats of {self.steps} "
            f"steps, after {WARM_UP_STEPS} or more of warm-up. Canvas shapes: {len(self.canvases)}"
            + ", each compiled during warm-up" * self.compiled
            + ".",
        ]

    def _also_applies(self) -> list[str]:
        try:
            implementation("torchvision", only_timed=True).caveat(self.recipe)
        except UnsupportedError:
            return []
        return ["torchvision"] if cluster.rank_count(self.experiment.request.nproc) == 1 else []

    def _time(self, speed: Speed, repeat: int) -> None:
        (side, variant), batch, first = (
            CONTENDERS[speed.impl],
            self.per_device * speed.devices,
            repeat == 0,
        )
        timed = self._window(self.recipe.with_training(batch=batch))
        job = self.experiment.job(
            side,
            "predict" if self.workload.inference else "train",
            self.recipe.with_training(batch=batch, steps=timed[-1] + 1 + first),
            seed=0,
            variant=variant,
            nproc=speed.devices,
            compiled=self.compiled,
            timing=Timing(timed[-1] + 1, counts_flops=first),
            proposals=self.scratch if self.recipe.task == "fast" else None,
            start_from=self.workload.weights and self.workload.weights.resolve(),
        )
        folder = self.scratch / f"{speed.impl}-{speed.devices}-{repeat}"
        [outcome] = launch([Launch(f"{speed.impl}, repeat {repeat + 1}", job, folder)])
        outcome.check(speed.impl)
        log, measured = read_log(folder)[: timed[-1] + 1], outcome.measured
        seconds, loading = (sum(log[step][key] for step in timed) for key in ("seconds", "loading"))
        speed.repeats.append(batch * len(timed) / seconds)
        speed.loader_waits.append(loading / seconds)
        speed.warm_ups.append(sum(entry["seconds"] for entry in log) - seconds)
        speed.peak_memory_bytes = max(speed.peak_memory_bytes, measured["peak_memory_bytes"])
        if first:
            # FLOPs were counted on the step after the window, and go with the area of the canvas.
            areas = [
                h * w
                for (h, w), _ in zip(self._canvases(job.recipe), range(timed[-1] + 2), strict=False)
            ]
            to_window = sum(areas[step] for step in timed) / len(timed) / areas[-1]
            speed.flops_per_image = measured["flops_per_step"] / batch * to_window
            speed.peak_flops_per_s = measured["peak_flops_per_s"]
        self.environment = (
            outcome.environment | self.environment
        )  # the first runs are those on every device

    def _window(self, recipe: Recipe) -> list[int]:
        """The steps that are timed. They are the same for every implementation and repeat."""
        seen: Counter[tuple[int, int]] = Counter()
        timed = []
        for step, canvas in enumerate(self._canvases(recipe)):
            if step >= WARM_UP_STEPS and seen[canvas] >= _WARM_UPS_PER_SHAPE * self.compiled:
                timed.append(step)
                self.canvases.add(canvas)
            seen[canvas] += 1
            if len(timed) == self.steps:
                break
        return timed

    def _canvases(self, recipe: Recipe) -> Iterator[tuple[int, int]]:
        dataset = self.experiment.dataset
        if self.workload.inference:
            return (
                prediction_view(dataset.val, step % len(dataset.val), recipe.input).canvas
                for step in count()
            )
        plan = Plan(dataset.train, recipe, seed=0)
        return (plan.groups(step)[0][0].canvas for step in count())


def _timing_options(
    request: Request, workload: Workload, per_device: int, scratch: Path
) -> Request:
    settings = ["train.rate=0.0001", "input.train_images=2048", "input.val_images=256"]
    settings += ["train.images_per_loss=1"] * (per_device % 2)
    if workload.shape:
        sides = re.fullmatch(r"(\d{2,4})x(\d{2,4})", workload.shape)
        if (
            not sides
            or request.names_data
            or not all(32 <= int(side) <= 8192 for side in sides.groups())
        ):
            raise InputError(
                "--shape is HEIGHTxWIDTH, such as 800x1344, from 32 to 8192, and excludes --data."
            )
        size = int(sides[1]), int(sides[2])
        settings += [f"input.short_side={min(size)}", f"input.long_side={max(size)}"]
        request = replace(request, data=generated_scenes(size, workload.objects))
    elif workload.objects:
        raise InputError("--objects goes with --shape.")
    return replace(
        request, overrides=[*settings, *request.overrides], out=scratch, checkpoint_seconds=1e9
    )
