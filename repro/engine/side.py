"""What an implementation is given, and what it must offer. Ours is one side, MMDetection another."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

import torch
from torch import Tensor

from repro.data.split import Found, Split
from repro.engine.checkpoint import State
from repro.engine.journal import Journal
from repro.recipe import Recipe

Trace = dict[str, Tensor]  # "stage/part" -> values


@dataclass(frozen=True)
class Source:
    """A stored split, with its stored proposals if the model is a Fast R-CNN."""

    file: Path
    proposals: Path | None = None

    @cached_property
    def split(self) -> Split:
        return Split.load(self.file)


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    class_count: int
    seed: int = 0
    device: str = "cpu"
    precision: Literal["fp32", "bf16", "fp64"] = "fp32"
    tuned: bool = True  # False runs a baseline just as it comes
    folder: Path = Path()  # for the side's own files

    @property
    def on_cuda(self) -> bool:
        return torch.device(self.device).type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights."""
        return torch.float64 if self.precision == "fp64" else torch.float32

    @property
    def loader_workers(self) -> int:
        """On a CPU they would only take cores from the network."""
        return min(8, (os.cpu_count() or 1) - 1) if self.on_cuda else 0

    def autocast(self) -> torch.autocast:
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, enabled=self.precision == "bf16")


class Side(Protocol):
    """Weights are exchanged under our names, and answers are raw: the harness does all scoring."""

    def __init__(self, setup: Setup) -> None: ...

    def tensors(self) -> dict[str, Tensor]:
        """The live parameters and BN statistics."""

    def train(self, source: Source, start: State, journal: Journal) -> None:
        """Run the steps from `start.step` on, from its weights and momentum, reporting each to `journal`."""

    def predict(self, source: Source, for_training: bool = False) -> Iterator[Found]:
        """Answers for every image, in order. `for_training` asks an RPN for its training proposals."""

    def watch(self, source: Source, trace: Trace, replay: Trace) -> None:
        """Have `train` write the stages of its first step to `trace`, drawing the samples in `replay`."""

    def environment(self) -> dict[str, str]:
        """Anything more that the run's record should say."""


def set_exact_float32() -> None:
    """PyTorch would let cuDNN compute "fp32" convolutions in TF32."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def copy_into(tensors: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
    with torch.no_grad():
        for name, tensor in tensors.items():
            tensor.copy_(weights[name])


def restore_momentum(optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor], start: State) -> None:
    for name, values in start.momentum.items():
        optimiser.state[tensors[name]]["momentum_buffer"] = torch.empty_like(tensors[name]).copy_(values)


def current_state(optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor], step: int) -> State:
    buffers = {name: optimiser.state.get(tensor, {}).get("momentum_buffer") for name, tensor in tensors.items()}
    return State(tensors, {name: buffer for name, buffer in buffers.items() if buffer is not None}, step)
