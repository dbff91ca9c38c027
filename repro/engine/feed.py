"""Brings batches to the device: made ahead by workers, and on a GPU copied while the step before runs."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from repro.backend.interface import Setup
from repro.data.plan import View
from repro.engine.loader import Batches
from repro.model.detector import Batch


def feed(batches: Batches, order: Iterable[list[View]], setup: Setup) -> Iterator[list[Batch]]:
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=order,
        collate_fn=list,
        num_workers=setup.loader_workers,
        pin_memory=setup.on_cuda,
    )
    return setup.clock.loading(_copied_ahead(loader, setup.device) if setup.on_cuda else loader)


def on_device(value: Any, device: str) -> Any:
    """`value` with every tensor inside it on `device`."""
    return _each_tensor(value, lambda tensor: tensor.to(device, non_blocking=True))


def _copied_ahead(loader: Iterable[list[Batch]], device: str) -> Iterator[list[Batch]]:
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def start_copy(passes: list[Batch]) -> tuple[list[Batch], Any]:
        with torch.cuda.stream(copying):
            return on_device(passes, device), copying.record_event()

    for (passes, arrived), _ in pairwise(map(start_copy, chain(loader, [[]]))):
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
