"""Brings batches to the device. On a GPU they are made ahead, and copied during the step before."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import cv2
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from repro.backend.step_log import Clock
from repro.data.plan import View
from repro.engine.loader import Batches
from repro.model.detector import Batch


def feed(batches: Batches, order: Iterable[list[View]], clock: Clock) -> Iterator[list[Batch]]:
    device = batches.device
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=order,
        collate_fn=list,
        num_workers=device.loader_workers,
        pin_memory=device.is_cuda,
        worker_init_fn=_use_one_thread,
    )
    return clock.loading(_copied_ahead(loader, device.name) if device.is_cuda else loader)


def on_device(value: Any, device: str) -> Any:
    """`value` with every tensor inside it on `device`."""
    return _each_tensor(value, lambda tensor: tensor.to(device, non_blocking=True))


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
