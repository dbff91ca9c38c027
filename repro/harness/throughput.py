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
from repro.settings.request import Request, Workload

_TITLES = {"rpn": "RPN", "fast": "Fast R-CNN", "faster": "Faster R-CNN"}


def measure(request: Request, workload: Workload, impls: Sequence[str]) -> Finding:
    devices = cluster.rank_count(request.nproc)
    batch = 1 if workload.inference else workload.batch or 2 * devices
    if batch % devices:
        raise InputError(
            "Inference is timed on one device."
            if workload.inference
            else "--nproc must divide --batch."
        )
    with scratch_folder("throughput") as scratch:
        benchmark = Benchmark(request, workload, batch // devices, scratch)
        impls = benchmark.checked(impls)
        speeds = benchmark.run(impls, devices, workload.repeats)
        # Under torchrun every rank must take part in a run, or only the first.
        fewer = [
            2**power
            for power in range((devices - 1).bit_length())
            if power == 0 or cluster.size() == 1
        ]
        scaling = [speed for some in fewer for speed in benchmark.run(impls, some, repeats=1)]

    mode = "inference" if workload.inference else "training"
    title = f"{_TITLES[workload.task]} {mode}, {request.precision}"
    grids, passed = (
        [tables.speed_table(f"{title}, measured", speeds, benchmark.method(batch))],
        None,
    )
    ours = next((speed for speed in speeds if speed.impl == "repro"), None)
    if not workload.inference:
        hours, passed = _hours(
            request, workload.task, speeds, batch, on_gpus=benchmark.experiment.device != "cpu"
        )
        grids.append(hours)

    leads = [
        f"{ours.rate / one.rate:.2f}x {one.impl}" for one in speeds if ours and one is not ours
    ]
    first = ours or speeds[0]
    finding = Finding(
        topic="throughput",
        answer=f"{title}, {benchmark.model}, on {benchmark.images} ({benchmark.environment['hardware']}): "
        + ", ".join([f"{first.impl} does {first.rate:.3g} images/s", *leads])
        + ".",
        passed=passed,
        tables=grids,
        data=[speed.as_json() | {"precision": request.precision} for speed in speeds],
        environment=benchmark.environment,
    )
    where = [
        workload.shape or benchmark.experiment.data_name,
        workload.objects and f"{workload.objects}objects",
    ]
    scale = [
        benchmark.experiment.catalog.recipe_name,
        benchmark.experiment.catalog.profile_name,
        f"{batch}on{devices}",
    ]
    name = "-".join(
        map(
            str,
            filter(None, ["throughput", workload.task, mode, request.precision, *where, *scale]),
        )
    )
    figures = {"scaling": tables.scaling_plot([*speeds, *scaling], title)} if scaling else {}
    finding.save(request.out or Path("outputs/throughput"), name, figures)
    return finding


def _hours(
    request: Request, task: str, speeds: list[Speed], batch: int, *, on_gpus: bool
) -> tuple[Grid, bool | None]:
    """There is a verdict only for the paper's own set-up."""
    catalog = request.catalog()
    schedule, is_papers = (
        catalog.recipe(ROWS[task]).train,
        catalog.is_whole_protocol and catalog.base_name == "paper",
    )
    reported, images = (
        REPORTED_HOURS.get(task) if is_papers else None,
        schedule.steps * schedule.batch,
    )
    table = tables.hours_table(speeds, images, reported, on_gpus)
    ours = next((speed for speed in speeds if speed.impl == "repro"), None)
    if not (
        ours and reported and on_gpus and (ours.devices, batch) == (PAPER_GPUS, schedule.batch)
    ):
        return table, None
    passed = ours.hours(images) <= reported
    verdict = f"Ours would take {'no longer' if passed else 'LONGER'} than the paper reports."
    return table._replace(notes=[*table.notes, verdict]), passed
