"""A stored split, as a worker and its loader processes read it."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.data.split import Split

type _SharedArray = tuple[Tensor, np.dtype[Any], tuple[int, ...]]  # its bytes, type and shape


@dataclass(frozen=True)
class Source:
    file: Path
    proposals: Path | None = None  # stored ones, if the model is a Fast R-CNN

    @cached_property
    def split(self) -> Split:
        return Split.load(self.file)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader process gets the split in shared memory, and so holds no copy of its own."""
        return _from_shared_arrays, (self.file, self.proposals, self._shared_arrays)

    @cached_property
    def _shared_arrays(self) -> dict[str, _SharedArray]:
        shared = {}
        for field in fields(self.split):
            array = np.ascontiguousarray(getattr(self.split, field.name))
            content = torch.from_numpy(array.reshape(-1).view(np.uint8)).share_memory_()
            shared[field.name] = content, array.dtype, array.shape
        return shared


def _from_shared_arrays(
    file: Path, proposals: Path | None, shared: dict[str, _SharedArray]
) -> Source:
    arrays = {
        name: np.frombuffer(content.numpy(), dtype).reshape(shape)
        for name, (content, dtype, shape) in shared.items()
    }
    source = Source(file, proposals)
    vars(source)["split"] = Split(**arrays)
    return source
