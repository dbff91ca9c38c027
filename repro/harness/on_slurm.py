"""The runs of `reproduce` as Slurm jobs: one for each run, and a last one for the tables."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from repro.errors import InputError
from repro.harness.reproduce import Study, plan, write_results
from repro.runs import slurm
from repro.runs.executor import Executor, finished_record, runs_to_do, store_specs
from repro.runs.progress import messages
from repro.runs.slot import Slot
from repro.settings.request import Request

_CORES_PER_GPU = 6  # most of them load images
_CORES_WITHOUT_GPU = 2


class Job(NamedTuple):
    id: str
    run: str | None  # its folder; None for the job that builds the tables
    is_new: bool


def submit(study: Study) -> list[Job]:
    """A run that already has a job in the queue gets no second one."""
    planner = study.planner
    submitter = slurm.Submitter(planner.out, slurm.job_settings(planner.request))
    Executor(planner).announce(study.specs)
    pending = runs_to_do(study.specs)
    store_specs(pending)

    # A job plans again, and must come to the same runs wherever it lands.
    request = replace(planner.request, device=planner.device, out=planner.out)
    question = (study.rows, study.impls, study.seeds)
    gpus = 0 if planner.device == "cpu" else planner.ranks
    cores = request.job_cores or (_CORES_PER_GPU * gpus or _CORES_WITHOUT_GPU * planner.ranks)

    queued = slurm.queued_jobs(planner.out)
    jobs: dict[str, Job] = {}
    for spec in pending:
        name = spec.folder.name
        if name in queued:
            jobs[name] = Job(queued[name].id, str(spec.folder), is_new=False)
        elif not finished_record(spec):  # its job may have ended since the plan was made
            needed = [jobs[run.folder.name].id for run in spec.needs if run.folder.name in jobs]
            work = partial(_do_run, name, replace(request, slurm=False), *question)
            job_id = submitter.submit(name, work, cores=cores, gpus=gpus, after_success=needed)
            jobs[name] = Job(job_id, str(spec.folder), is_new=True)

    work = partial(_build_tables, request, *question)
    all_ids = [job.id for job in jobs.values()]
    last_id = submitter.submit(slurm.TABLES, work, cores=1, after_end=all_ids)
    return [*jobs.values(), Job(last_id, None, is_new=True)]


def _do_run(
    name: str, request: Request, rows: Sequence[str], impls: Sequence[str], seeds: int
) -> None:
    study = plan(request, rows, impls, seeds)
    by_name = {run.folder.name: run for spec in study.specs for run in spec.with_needs()}
    if name not in by_name:
        raise InputError(
            f"The code, recipe or data have changed since {name} was submitted. Run the command "
            "again."
        )
    # Other jobs share the cached features, so the executor is not left to remove them.
    with closing(Slot(int(os.environ["SLURM_CPUS_PER_TASK"]))) as slot:
        Executor(study.planner, [slot]).complete(by_name[name])


def _build_tables(request: Request, rows: Sequence[str], impls: Sequence[str], seeds: int) -> None:
    study = plan(request, rows, impls, seeds)
    planner = study.planner
    executor = Executor(planner)
    executor.score_earlier_runs_again()
    executor.give_places(study.specs)
    if set(slurm.queued_jobs(planner.out)) <= {slurm.TABLES}:  # else a later command's last job
        planner.features.close()
    for spec in runs_to_do(study.specs):
        messages.print(f"Not finished: {spec.label}.")
    messages.print(f"The report, with tables and plots beside it: {write_results(study).page}")
