"""The processes that share a run, one per device. All this also works for a single process."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import Any

import torch
import torch.distributed as dist

_ITEMS_PER_ROUND = 32


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def wait_for_all() -> None:
    summed([0.0])


def summed(values: list[float]) -> list[float]:
    """Over all ranks. It returns once the slowest has called it."""
    if count() == 1:
        return values
    total = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(total)
    return total.tolist()


def copy_from_first(tensors: Iterable[torch.Tensor]) -> None:
    """Give every rank's tensors the values of the first rank's."""
    for tensor in tensors if count() > 1 else ():
        dist.broadcast(tensor, src=0)


def own_share(total: int) -> range:
    """Which of `total` items this rank takes. None is repeated to even the shares out."""
    return range(rank(), total, count())


def joined[Item](share: Iterator[Item], total: int) -> Iterator[Item]:
    """All `total` items in order, on every rank, from the items of each rank's `own_share`."""
    if count() == 1:
        yield from share
        return
    for _ in range(0, total, _ITEMS_PER_ROUND * count()):
        shares: list[Any] = [None] * count()
        dist.all_gather_object(shares, list(islice(share, _ITEMS_PER_ROUND)))
        yield from (item for item in chain.from_iterable(zip_longest(*shares)) if item is not None)
