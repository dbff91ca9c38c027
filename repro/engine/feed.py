"""Brings batches to the device. On a GPU they are made ahead, and copied during the step before."""

import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import cv2
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from repro.backend.loader_process import start_shielded
from repro.backend.step_log import Clock
from repro.data.plan import View
from repro.engine.loader import Batches
from repro.model.detector import Batch

_SHARED_MEMORY = Path("/dev/shm")
_MOST_PREFETCHED_BYTES = 2 << 30


def feed(batches: Batches, order: Iterable[list[View]], clock: Clock) -> Iterator[list[Batch]]:
    device = batches.device
    workers, prefetch = device.loader_workers, None
    if workers:
        steps = iter(order)
        first = list(islice(steps, 1))
        order = chain(first, steps)
        ahead = _steps_that_fit_shared_memory(first[0]) if first else 0
        workers = min(workers, ahead)
        prefetch = min(2, ahead // workers) if workers else None
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=order,
        collate_fn=list,
        num_workers=workers,
        prefetch_factor=prefetch,
        pin_memory=device.is_cuda,
        worker_init_fn=_use_one_thread,
    )
    loaded = start_shielded(loader)
    return clock.loading(_copied_ahead(loaded, device.name) if device.is_cuda else loaded)


def on_device(value: Any, device: str) -> Any:
    """`value` with every tensor inside it on `device`."""
    return _each_tensor(value, lambda tensor: tensor.to(device, non_blocking=True))


def _steps_that_fit_shared_memory(views: list[View]) -> int:
    """Loader processes hand pixels over through it, and a container may have only 64 MB."""
    room = _MOST_PREFETCHED_BYTES
    if _SHARED_MEMORY.is_dir():
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        # Half, since later steps may have larger canvases.
        room = min(room, shutil.disk_usage(_SHARED_MEMORY).free // (2 * ranks_here))
    return room // sum(3 * math.prod(view.canvas) for view in views)


def _use_one_thread(_: int) -> None:
    cv2.setNumThreads(1)  # or every loader process would start a thread for each core


def _copied_ahead(loader: Iterable[list[Batch]], device: str) -> Iterator[list[Batch]]:
    copying = torch.cuda.Stream(device)
    computing = torch.cuda.current_stream(device)

    def start_copy(passes: list[Batch]) -> tuple[list[Batch], Any]:
        with torch.cuda.stream(copying):
            return on_device(passes, device), copying.record_event()

    # Taking them in pairs starts each copy one step early. The empty list ends the last pair.
    copies = map(start_copy, chain(loader, [[]]))
    for (passes, arrived), _ in pairwise(copies):
        computing.wait_event(arrived)
        # Or the allocator would hand their memory to the next copy while the step still reads it.
        _each_tensor(passes, lambda tensor: tensor.record_stream(computing))
        yield passes


def _each_tensor(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: _each_tensor(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_each_tensor(item, change) for item in value]
        return (
            items if isinstance(value, list) else type(value)(*items)
        )  # the tuples are named ones
    return value
