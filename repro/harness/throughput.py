"""How fast is each implementation, and how does that compare with the reported hours?"""

from collections.abc import Sequence
from pathlib import Path

from repro.errors import InputError
from repro.harness.benchmark import ROWS, Benchmark
from repro.report import speeds as tables
from repro.report.finding import Finding
from repro.report.grid import Grid
from repro.report.speeds import PAPER_GPUS, REPORTED_HOURS, Speed
from repro.runs import cluster
from repro.runs.scratch import scratch_folder
from repro.settings.changes import IMAGENET, row_changes
from repro.settings.request import Request, Workload

_TITLES = {"rpn": "RPN", "fast": "Fast R-CNN", "faster": "Faster R-CNN"}


def measure(request: Request, workload: Workload, impls: Sequence[str]) -> Finding:
    devices = cluster.rank_count(request.nproc)
    batch = 1 if workload.inference else workload.batch or 2 * devices
    if workload.inference and devices > 1:
        raise InputError("Inference is timed on one device.")
    if batch % devices:
        raise InputError("--nproc must divide --batch.")
    with scratch_folder("throughput") as scratch:
        benchmark = Benchmark(request, workload, batch // devices, scratch)
        impls = benchmark.checked(impls)
        speeds = benchmark.run(impls, devices, workload.repeats)
        scaling = []
        for fewer in _fewer_devices(devices):
            scaling += benchmark.run(impls, fewer, repeats=1)

    mode = "inference" if workload.inference else "training"
    model = f"Row {workload.row}" if workload.row else _TITLES[workload.task]
    title = f"{model} {mode}, {request.precision}"
    grids = [tables.speed_table(f"{title}, measured", speeds, benchmark.method(batch))]
    passed = None
    if not workload.inference:
        hours, passed = _hours(request, benchmark, speeds, batch)
        grids.append(hours)

    subject = f"{title}, {benchmark.model}, on {benchmark.images}"
    finding = Finding(
        topic="throughput",
        answer=f"{subject} ({benchmark.environment['hardware']}): {_leads(speeds)}.",
        passed=passed,
        tables=grids,
        data=[speed.as_json() | {"precision": request.precision} for speed in speeds],
        environment=benchmark.environment,
    )
    planner = benchmark.planner
    name = [
        "throughput",
        workload.row or workload.task,
        mode,
        request.precision,
        workload.shape or planner.data_name,
    ]
    if workload.objects:
        name.append(f"{workload.objects}objects")
    name += [planner.catalog.recipe_name, planner.catalog.profile_name, f"{batch}on{devices}"]
    figures = {"scaling": tables.scaling_plot([*speeds, *scaling], title)} if scaling else {}
    finding.save(request.out or Path("outputs/throughput"), "-".join(name), figures)
    return finding


def _fewer_devices(devices: int) -> list[int]:
    """1, 2, 4 and so on. Under torchrun every rank must take part in a run, or only the first."""
    powers = [2**power for power in range((devices - 1).bit_length())]
    return powers if cluster.size() == 1 else powers[:1]


def _ours(speeds: list[Speed]) -> Speed | None:
    return next((speed for speed in speeds if speed.impl == "repro"), None)


def _leads(speeds: list[Speed]) -> str:
    ours = _ours(speeds)
    first = ours or speeds[0]
    parts = [f"{first.impl} does {first.rate:.3g} images/s"]
    if ours:
        others = [speed for speed in speeds if speed is not ours]
        parts += [f"{ours.rate / other.rate:.2f}x {other.impl}" for other in others]
    return ", ".join(parts)


def _hours(
    request: Request, benchmark: Benchmark, speeds: list[Speed], batch: int
) -> tuple[Grid, bool | None]:
    """There is a verdict only for the paper's own set-up."""
    catalog = request.catalog()
    task = benchmark.recipe.task
    on_gpus = benchmark.planner.device != "cpu"
    schedule = benchmark.whole_schedule.train
    images = schedule.steps * schedule.batch
    is_unchanged = (
        benchmark.row == ROWS[task] and row_changes(catalog, ROWS[task]).keys() <= IMAGENET
    )
    is_the_papers = is_unchanged and (catalog.base_name, catalog.profile_name) == ("paper", "full")
    reported = REPORTED_HOURS.get(task) if is_the_papers else None
    table = tables.hours_table(speeds, images, reported, on_gpus)

    ours = _ours(speeds)
    if not (
        ours and reported and on_gpus and (ours.devices, batch) == (PAPER_GPUS, schedule.batch)
    ):
        return table, None
    passed = ours.hours(images) <= reported
    verdict = f"Ours would take {'no longer' if passed else 'LONGER'} than the paper reports."
    return table._replace(notes=[*table.notes, verdict]), passed
