"""Inside a worker: one run, from its folder to its outcome, whatever goes wrong on the way."""

import multiprocessing
import os
import sys
import traceback
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import torch
import torch.distributed as dist

from repro.backend import ranks, timing
from repro.backend.actions import Actions, ShowProgress
from repro.backend.interface import Implementation
from repro.backend.run_files import SPEC, WORKER_LOCK, WORKER_OUTPUT
from repro.backend.spec import RunSpec
from repro.collector import collector_paused
from repro.data.split import Detections, Split
from repro.errors import DivergedError, InputError, ReproError
from repro.files import lock_on, remove_partial_files
from repro.metrics.recall import Scores
from repro.metrics.summary import summarise
from repro.runs import cluster
from repro.runs.environment import describe_environment
from repro.runs.implementations import implementation
from repro.runs.outcome import Outcome
from repro.user_code.reference import by_content, users_frames


def perform(folder: Path, show_progress: ShowProgress) -> Outcome:
    try:
        spec = _on_this_ranks_device(RunSpec.model_validate_json((folder / SPEC).read_bytes()))
        if spec.timing and spec.timing.waits_for_turn:
            show_progress = partial(_show_and_wait, show_progress)
        implementation_class, code = _load(spec.impl)
        if code != spec.code or (spec.user_code and _user_code(spec) != spec.user_code):
            raise InputError(
                "The code or its libraries are no longer those that the command began with. "
                "Run it again. Every machine must have the same."
            )
        with lock_on(folder / WORKER_LOCK) if ranks.rank() == 0 else nullcontext():
            if ranks.rank() == 0:
                remove_partial_files(folder)
            ranks.wait_for_all()
            with users_frames(
                [*spec.recipe.references, *([spec.impl] if ":" in spec.impl else [])]
            ):
                actions = Actions(spec, implementation_class, show_progress, partial(_scores, spec))
                act = (
                    partial(timing.measure, actions)
                    if spec.timing
                    else getattr(actions, spec.action)
                )
                measured = act()
            ranks.wait_for_all()
        environment = describe_environment(spec.device, spec.nproc)
        environment |= actions.implementation.environment()
        return Outcome(environment=environment, measured=measured or {})
    except DivergedError as error:  # every rank has seen it
        return Outcome(error=str(error), exit_status=error.exit_status)
    except ReproError as error:
        return Outcome(error=str(error), exit_status=error.exit_status, lone_rank=_lone_rank())
    except torch.OutOfMemoryError:
        traceback.print_exc()
        message = (
            "The GPU has too little memory. Try --precision bf16, more GPUs, or --set "
            f"train.images_per_loss=1 (see {folder / WORKER_OUTPUT})"
        )
        return Outcome(error=message, exit_status=1, lone_rank=_lone_rank())
    except Exception as error:
        traceback.print_exc()
        message = f"{type(error).__name__}: {error} (see {folder / WORKER_OUTPUT})"
        return Outcome(error=message, exit_status=1, lone_rank=_lone_rank())


def _show_and_wait(show_progress: ShowProgress, phase: str, done: int, total: int) -> None:
    """Progress is shown between two steps, while the clock does not count."""
    show_progress(phase, done, total)
    sys.stdin.readline()


def _user_code(spec: RunSpec) -> tuple[str, ...]:
    return tuple(map(by_content, spec.recipe.references))


def _scores(spec: RunSpec, truth: Split, detections: Detections) -> Scores:
    """Handed to the actions, so that the scorer is no part of the code that a run's key names."""
    return summarise(truth, detections, proposals=not spec.recipe.has_roi_head).scores


@cache
def _load(impl: str) -> tuple[type[Implementation], str]:
    """Its class, and the digest of its code as it was imported. Later edits reach neither."""
    known = implementation(impl, only_timed=True)
    with collector_paused():
        kind = known.load()
    # Loader processes then start from one that has imported all this, and share its memory.
    multiprocessing.set_forkserver_preload([__name__, kind.__module__])
    return kind, known.code().digest()


def _on_this_ranks_device(spec: RunSpec) -> RunSpec:
    if spec.nproc > 1 and spec.device == "cuda":
        spec = spec.but(device=f"cuda:{os.environ['LOCAL_RANK']}")
    if spec.device.startswith("cuda:"):
        torch.cuda.set_device(spec.device)
    if spec.nproc > 1 and not dist.is_initialized():
        dist.init_process_group(
            "gloo" if spec.device == "cpu" else "cpu:gloo,cuda:nccl",
            store=cluster.store(os.environ.get(cluster.LAUNCH, "workers")),
            rank=int(os.environ["RANK"]),
            world_size=spec.nproc,
        )
    return spec


def _lone_rank() -> int | None:
    return ranks.rank() if ranks.count() > 1 else None
