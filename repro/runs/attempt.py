"""One job, from its folder to its outcome, whatever goes wrong on the way."""

import os
import traceback
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock

from repro.backend import ranks
from repro.errors import DivergedError, ReproError
from repro.files import remove_partial_files
from repro.runs import cluster, timing
from repro.runs import job as names
from repro.runs.environment import describe_environment
from repro.runs.job import Job, Outcome
from repro.runs.work import Report, Work


def do_job(folder: Path, report: Report) -> Outcome:
    try:
        job = _on_own_device(Job.model_validate_json((folder / names.JOB).read_bytes()))
        # The worker of a command that was killed may still be in its last step.
        with FileLock(folder / "worker.lock") if ranks.rank() == 0 else nullcontext():
            if ranks.rank() == 0:
                remove_partial_files(folder)
            ranks.wait_for_all()
            work = Work(job, folder, report)
            measured = timing.measure(work) if job.timing else getattr(work, job.action)()
            ranks.wait_for_all()
        environment = describe_environment(job.device, job.nproc) | work.side.environment()
        return Outcome(environment=environment, measured=measured or {})
    except DivergedError as error:
        return Outcome(error=str(error), exit_status=error.exit_status)
    except ReproError as error:
        return Outcome(error=str(error), exit_status=error.exit_status, lone_rank=_lone_rank())
    except Exception as error:
        traceback.print_exc()
        message = f"{type(error).__name__}: {error} (see {folder / names.WORKER_OUTPUT})"
        return Outcome(error=message, exit_status=1, lone_rank=_lone_rank())


def _on_own_device(job: Job) -> Job:
    if job.nproc > 1 and job.device == "cuda":
        job = job.model_copy(update={"device": f"cuda:{os.environ['LOCAL_RANK']}"})
    if job.device.startswith("cuda:"):
        torch.cuda.set_device(job.device)
    if job.nproc > 1 and not dist.is_initialized():
        backend = "gloo" if job.device == "cpu" else "cpu:gloo,cuda:nccl"
        store = cluster.store(os.environ.get(cluster.LAUNCH, "workers"))
        dist.init_process_group(
            backend, store=store, rank=int(os.environ["RANK"]), world_size=job.nproc
        )
    return job


def _lone_rank() -> int | None:
    return ranks.rank() if ranks.count() > 1 else None
