"""Measured speeds as tables, hours for the schedule, and a plot of how they scale."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

lazy from matplotlib.figure import Figure

from repro.errors import counted
from repro.report.grid import Grid
lazy from repro.report.style import panels, styled

PAPER_GPUS = 8
# Lin et al., sections 5.1 and 5.2, on 8 GPUs of a model that they do not name.
REPORTED_HOURS = {"rpn": 8.0, "fast": 10.0}


@dataclass
class Speed:
    """One implementation on some number of devices. Lists have one entry for each repeat."""

    impl: str
    devices: int
    repeats: list[float] = field(default_factory=list)  # images a second, end to end
    loader_waits: list[float] = field(default_factory=list)  # as shares of the time
    warm_ups: list[float] = field(default_factory=list)  # seconds
    peak_memory_bytes: float = 0
    flops_per_image: float = 0
    peak_flops_per_s: float = 0

    @property
    def rate(self) -> float:
        return statistics.median(self.repeats)

    @property
    def model_only_rate(self) -> float:
        return statistics.median(
            rate / (1 - wait) for rate, wait in zip(self.repeats, self.loader_waits, strict=True)
        )

    @property
    def share_of_peak(self) -> float:
        return self.model_only_rate * self.flops_per_image / self.peak_flops_per_s

    def hours(self, images: int) -> float:
        return images / self.rate / 3600

    def as_json(self) -> dict[str, Any]:
        return {
            "impl": self.impl,
            "devices": self.devices,
            "images_per_s": self.rate,
            "repeats": self.repeats,
            "model_only_images_per_s": self.model_only_rate,
            "loader_wait": statistics.median(self.loader_waits),
            "warm_up_s": statistics.median(self.warm_ups),
            "peak_memory_bytes": self.peak_memory_bytes,
            "flops_per_image": self.flops_per_image,
            "share_of_peak": self.share_of_peak,
        }


def speed_table(title: str, speeds: Sequence[Speed], notes: Sequence[str]) -> Grid:
    ours = next((speed.rate for speed in speeds if speed.impl == "repro"), None)
    header = [
        "",
        "images/s",
        "repeats",
        "our lead",
        "model only",
        "loader",
        "warm-up",
        "memory",
        "GFLOP",
        "of peak",
    ]
    lines = [
        [
            speed.impl,
            _rate(speed.rate),
            f"{_rate(min(speed.repeats))}-{_rate(max(speed.repeats))}",
            f"{ours / speed.rate:.2f}x" if ours and speed.impl != "repro" else "",
            _rate(speed.model_only_rate),
            f"{statistics.median(speed.loader_waits):.1%}",
            f"{statistics.median(speed.warm_ups):.1f} s",
            f"{speed.peak_memory_bytes / 1e9:.2f} GB",
            f"{speed.flops_per_image / 1e9:.1f}",
            f"{speed.share_of_peak:.0%}",
        ]
        for speed in speeds
    ]
    peak = speeds[0].peak_flops_per_s / 1e12
    key = (
        "Model only leaves out the wait for the loader. "
        "GFLOP counts an image's convolutions and matrix products as "
        f"they were run; the measured peak is {peak:.2f} TFLOP/s."
    )
    return Grid(title, header, [lines], [*notes, key], range(1, len(header)))


def hours_table(
    speeds: Sequence[Speed], images: int, reported: float | None, on_gpus: bool
) -> Grid:
    devices, kind = speeds[0].devices, "GPU" if on_gpus else "CPU rank"
    header = ["", f"on {counted(devices, kind)}, at the measured rate"]
    lines = [[speed.impl, _hours(speed.hours(images))] for speed in speeds]
    notes = [f"The schedule shows {images:,} images."]
    if devices < PAPER_GPUS:
        header.append(f"projected to {PAPER_GPUS}")
        for line, speed in zip(lines, speeds, strict=True):
            line.append(_hours(speed.hours(images) * devices / PAPER_GPUS))
        notes.append(
            f"The projection assumes {PAPER_GPUS} such devices, each as fast as here, "
            "and that reducing gradients "
            "and sharing the loader's cores cost nothing more. It gets no verdict."
        )
    if reported:
        notes.append(f"Published: about {reported:g} h on {PAPER_GPUS} GPUs of 2016 (Lin et al.).")
    return Grid("Hours for the whole schedule", header, [lines], notes, range(1, len(header)))


def scaling_plot(speeds: Sequence[Speed], title: str) -> Figure:

    with styled():
        figure, [axes] = panels(1, 1, (7, 4.2))
        for impl in dict.fromkeys(speed.impl for speed in speeds):
            points = sorted((speed.devices, speed.rate) for speed in speeds if speed.impl == impl)
            devices, rates = zip(*points, strict=True)
            [line] = axes.plot(devices, rates, marker="o", label=f"{impl}, measured")
            perfect = [rates[0] * count / devices[0] for count in devices]
            axes.plot(
                devices,
                perfect,
                ":",
                color=line.get_color(),
                label=f"{impl}, if it scaled perfectly",
            )
        axes.set(title=title, xlabel="devices", ylabel="images/s", xticks=devices, ylim=(0, None))
        axes.legend()
    return figure


def _rate(rate: float) -> str:
    return f"{rate:.0f}" if rate >= 100 else f"{rate:#.3g}"


def _hours(hours: float) -> str:
    return f"{hours:.1f} h" if hours >= 1 else f"{60 * hours:.1f} min"
