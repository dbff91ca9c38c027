"""How every implementation uses its device, so that all are held to the same rules."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from repro.backend.spec import Precision

_FULL_SIZE_IMAGE = 800 * 1344  # pixels
PIXELS_PER_GPU_BYTE = _FULL_SIZE_IMAGE / (4 << 30)  # eager ResNet-101 needs a third of those bytes
_MOST_LOADER_WORKERS = 12


class Device(NamedTuple):
    name: str = "cpu"
    precision: Precision = "fp32"

    @property
    def is_cuda(self) -> bool:
        return torch.device(self.name).type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights."""
        return torch.float64 if self.precision == "fp64" else torch.float32

    @property
    def loader_workers(self) -> int:
        if not self.is_cuda:
            return 0  # they would only take cores from the network
        cores = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(1, min(_MOST_LOADER_WORKERS, cores - 2))

    @property
    def pixels_per_pass(self) -> int:
        """A CPU is quickest on what stays in its cache, and a GPU on all that its memory holds."""
        if not self.is_cuda:
            return _FULL_SIZE_IMAGE // 2
        memory = torch.cuda.get_device_properties(self.name).total_memory
        return max(2 * _FULL_SIZE_IMAGE, int(memory * PIXELS_PER_GPU_BYTE))

    def autocast(self) -> torch.autocast:
        kind = torch.device(self.name).type
        return torch.autocast(kind, torch.bfloat16, enabled=self.precision == "bf16")

    def compile(self, function: Callable[..., Any]) -> Any:
        """For fixed shapes, and on a GPU with CUDA graphs."""
        torch._dynamo.config.recompile_limit = 64  # a graph for each canvas; the default is 8
        return torch.compile(function, dynamic=False, options={"triton.cudagraphs": self.is_cuda})


def forbid_tf32() -> None:
    """PyTorch would let cuDNN compute "fp32" convolutions with 10 bits of mantissa."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


def cudnn_rules(*, search: bool = False) -> AbstractContextManager[None]:
    """No TF32, for a while. cuDNN can `search` for each shape's quickest kernel, which pays only
    with few shapes and many steps."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=search, allow_tf32=False)
