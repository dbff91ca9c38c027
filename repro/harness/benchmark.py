"""Times implementations on one workload. They take turns, so a busy spell falls on all alike."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from statistics import fmean

from repro.backend.spec import RunSpec, Timing, Variant
from repro.data.geometry import Size
from repro.data.plan import Plan, prediction_view
from repro.data.scenes import generated_scenes
from repro.errors import InputError, UnsupportedError, unknown
from repro.report import conditions
from repro.report.speeds import Speed
from repro.runs.implementations import IMPLEMENTATIONS, contenders, implementation, title_of
from repro.runs.launcher import run_all
from repro.runs.outcome import Outcome
from repro.runs.planner import Planner
from repro.runs.progress import messages
from repro.runs.record import read_log
from repro.runs.turns import run_in_turns
from repro.settings.recipe import Recipe
from repro.settings.request import Request, Workload

ROWS = {"rpn": "1c", "fast": "2c", "faster": "joint"}  # by task
WARM_UP_STEPS = 2
_WARM_UPS_PER_SHAPE = 3  # to compile, to run once, and to record a CUDA graph


class Benchmark:
    def __init__(
        self, request: Request, workload: Workload, per_device: int, scratch: Path
    ) -> None:
        self.workload = workload
        self.per_device = per_device  # images in a step
        self.scratch = scratch
        row = self.row = workload.row or ROWS[workload.task]
        self.planner = Planner(_timing_request(request, workload, per_device, scratch), [row])
        self.recipe = self.planner.recipe(row)
        real = request.catalog().recipe(row)
        images = self.planner.dataset.train_images_in_all
        self.whole_schedule = real.in_steps(min(images, real.input.train_images or images))
        # Judged on the whole schedule, so that what is timed is what a real run would do.
        self.compiled = not workload.inference and self.planner.compiles(self.whole_schedule)
        self.steps = workload.steps or (3 if self.planner.device == "cpu" else 100)
        self.by_steps = workload.interleave == "steps"
        if self.by_steps and (self.planner.device != "cpu" or self.planner.ranks > 1):
            # A GPU's loader would work ahead during the others' turns, and seem to cost nothing.
            raise InputError("--interleave steps needs --device cpu and one rank.")
        self.environment: dict[str, str] = {}
        self.canvases: set[Size] = set()
        if self.recipe.task == "fast":
            self.planner.write_stand_in_proposals(self.recipe, scratch)

    @property
    def model(self) -> str:
        return conditions.model(self.recipe.model_dump())

    @property
    def images(self) -> str:
        shape, objects = self.workload.shape, self.workload.objects
        name = f"generated scenes of {shape}" if shape else self.planner.dataset.name
        return f"{name} with {objects} objects each" if objects else name

    def checked(self, names: Sequence[str]) -> list[str]:
        """The contenders that were named, or all that apply and need no building."""
        chosen = list(dict.fromkeys(names)) or list(filter(self._applies, contenders()))
        for name in chosen:
            impl, variant = _contender(name)
            known = implementation(impl, only_timed=True)
            known.check_variant(variant)
            known.check_installed()
            known.caveat(self.recipe)
        return chosen

    def run(self, names: Sequence[str], devices: int, repeats: int) -> list[Speed]:
        speeds = [Speed(name, devices) for name in names]
        recipe = self.recipe.with_training(batch=self.per_device * devices)
        timed = self._timed_steps(recipe)
        for repeat in range(repeats):
            timing = Timing(timed[-1] + 1, counts_flops=repeat == 0, waits_for_turn=self.by_steps)
            specs = [self._spec(speed, repeat, timing) for speed in speeds]
            outcomes = run_in_turns(specs) if self.by_steps else (run_all([s])[0] for s in specs)
            for speed, spec, outcome in zip(speeds, specs, outcomes, strict=True):
                self._add_repeat(speed, spec, outcome, timed)
                rate = f"{speed.repeats[-1]:.3g} images/s"
                messages.print(f"{speed.impl} on {devices}, repeat {repeat + 1}: {rate}")
        # The peak is the machine's, and a busy spell can only lower a probe of it.
        peak = max(speed.peak_flops_per_s for speed in speeds)
        return [replace(speed, peak_flops_per_s=peak) for speed in speeds]

    def method(self, batch: int) -> list[str]:
        backbone = Path(self.recipe.backbone.weights).name
        weights = self.workload.weights or f"{backbone} backbone, untrained heads"
        compiled = ", each compiled during warm-up" if self.compiled else ""
        return [
            f"Recipe {self.planner.catalog.recipe_name}, {self.model} ({weights}), "
            f"{batch} a step of {self.images}; {self.environment['hardware']}.",
            f"End to end, on the slowest rank. Median of {self.workload.repeats} "
            f"repeats of {self.steps} steps, after {WARM_UP_STEPS} or more of warm-up, "
            f"interleaved by {self.workload.interleave}. "
            f"Canvas shapes: {len(self.canvases)}{compiled}.",
        ]

    def _applies(self, name: str) -> bool:
        impl, variant = _contender(name)
        try:
            implementation(impl, only_timed=True).caveat(self.recipe)
        except UnsupportedError as error:
            if impl in IMPLEMENTATIONS and variant == "tuned":
                messages.print(f"{title_of(impl)} is left out. {error}")
            return False
        return variant != "compiled-ops" and (impl in IMPLEMENTATIONS or self.planner.ranks == 1)

    def _add_repeat(self, speed: Speed, spec: RunSpec, outcome: Outcome, timed: list[int]) -> None:
        """From the run's steps with the numbers `timed`."""
        batch, timing = spec.recipe.train.batch, spec.timing
        assert timing is not None
        log = read_log(spec.folder)[: timing.steps]
        seconds = sum(log[step]["seconds"] for step in timed)
        speed.repeats.append(batch * len(timed) / seconds)
        speed.loader_waits.append(sum(log[step]["loading"] for step in timed) / seconds)
        speed.warm_ups.append(sum(entry["seconds"] for entry in log) - seconds)
        measured = outcome.measured
        speed.peak_memory_bytes = max(speed.peak_memory_bytes, measured["peak_memory_bytes"])
        if timing.counts_flops:
            # They were counted on the step after the timed ones, and go with the canvas's area.
            canvases = islice(self._canvases(spec.recipe), timing.steps + 1)
            areas = [height * width for height, width in canvases]
            relative_area = fmean(areas[step] for step in timed) / areas[-1]
            speed.flops_per_image = measured["flops_per_step"] / batch * relative_area
            speed.peak_flops_per_s = measured["peak_flops_per_s"]
        # The first runs are those on every device, so what they said stands.
        self.environment = outcome.environment | self.environment

    def _spec(self, speed: Speed, repeat: int, timing: Timing) -> RunSpec:
        impl, variant = _contender(speed.impl)
        recipe = self.recipe.with_training(
            batch=self.per_device * speed.devices, steps=timing.steps + timing.counts_flops
        )
        return self.planner.spec(
            impl,
            "predict" if self.workload.inference else "train",
            recipe,
            self.scratch / f"{speed.impl.rpartition(':')[2]}-{speed.devices}-{repeat}",
            label=f"{speed.impl}, repeat {repeat + 1}",
            variant=variant,
            nproc=speed.devices,
            compiled=self.compiled,
            timing=timing,
            proposals=self.scratch if recipe.task == "fast" else None,
            **({"start_from": weights.resolve()} if (weights := self.workload.weights) else {}),
        )

    def _timed_steps(self, recipe: Recipe) -> list[int]:
        """They are the same for every implementation and repeat."""
        warm_ups = _WARM_UPS_PER_SHAPE if self.compiled else 0
        times_seen: Counter[Size] = Counter()
        timed = []
        for step, canvas in enumerate(self._canvases(recipe)):
            if step >= WARM_UP_STEPS and times_seen[canvas] >= warm_ups:
                timed.append(step)
                self.canvases.add(canvas)
            times_seen[canvas] += 1
            if len(timed) == self.steps:
                break
        return timed

    def _canvases(self, recipe: Recipe) -> Iterator[Size]:
        """Of each step, without end."""
        train, val = self.planner.dataset.train, self.planner.dataset.val
        if self.workload.inference:
            return (prediction_view(val, step % len(val), recipe.input).canvas for step in count())
        plan = Plan(train, recipe, seed=0)
        return (plan.groups(step)[0][0].canvas for step in count())


def _contender(name: str) -> tuple[str, Variant]:
    if ":" in name:  # the user's own
        return name, "tuned"
    if name not in contenders():
        raise unknown("implementation", name, contenders())
    return contenders()[name]


def _timing_request(
    request: Request, workload: Workload, per_device: int, scratch: Path
) -> Request:
    settings = ["train.rate=0.0001", "input.train_images=2048", "input.val_images=256"]
    if per_device % 2:
        settings.append("train.images_per_loss=1")
    if workload.shape:
        match = re.fullmatch(r"(\d{2,4})x(\d{2,4})", workload.shape)
        size = (int(match[1]), int(match[2])) if match else (0, 0)
        if request.names_data or min(size) < 32 or max(size) > 8192:
            raise InputError(
                "--shape is HEIGHTxWIDTH, such as 800x1344, from 32 to 8192, and excludes --data."
            )
        settings += [f"input.short_side={min(size)}", f"input.long_side={max(size)}"]
        request = replace(request, data=generated_scenes(size, workload.objects))
    elif workload.objects:
        raise InputError("--objects goes with --shape.")
    overrides = [*settings, *request.overrides]
    return replace(request, overrides=overrides, out=scratch, checkpoint_seconds=1e9)
