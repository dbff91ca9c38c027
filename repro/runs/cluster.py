"""A command that torchrun has started on several machines.

The first rank does what the command says. The others only start a worker whenever it does, so no
collective call is pending while it scores and plots.
"""

import os
from datetime import timedelta
from functools import cache
from typing import Any

lazy import torch.distributed as dist
lazy from torch.distributed.rendezvous import rendezvous

from repro.errors import InputError

LAUNCH = "FPN_REPRO_LAUNCH"  # tells one launch's workers from the next's


def size() -> int:
    """The number of ranks that torchrun started this command on; 1 without torchrun."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def rank_count(nproc: int) -> int:
    """The ranks that share a run: torchrun's, or those that `--nproc` asks for."""
    if size() > 1 and nproc > 1:
        raise InputError("torchrun has already chosen the ranks, so leave out --nproc.")
    return max(nproc, size())


def is_follower() -> bool:
    return size() > 1 and os.environ["RANK"] != "0"


def store(prefix: str) -> Any:

    # torchrun's store outlives a restart of its ranks.
    prefix = f"fpn-repro/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{prefix}"
    return dist.PrefixStore(prefix, _connection())  # type: ignore[attr-defined]


@cache
def _connection() -> Any:

    return next(rendezvous("env://", timeout=timedelta(days=20)))[0]
