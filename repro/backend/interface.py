"""What an implementation is given, and what it must offer. Ours is one side, MMDetection another."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from repro.backend.checkpoint import State, check_fit, load_model
from repro.backend.step_log import Clock, StepLog
from repro.data.split import ImageDetections, Split
from repro.settings.recipe import Recipe

Trace = dict[str, Tensor]  # "stage/part" -> values
_FULL_SIZE_IMAGE = 800 * 1344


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
    variant: Literal["tuned", "stock", "compiled-ops"] = "tuned"  # of a baseline
    compiled: bool = False  # train under torch.compile, with fixed shapes
    one_at_a_time: bool = False  # predict as a caller who waits for each image would have it
    folder: Path = Path()  # for the side's own files
    clock: Clock = field(default_factory=Clock)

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
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(1, min(12, cores - 2)) if self.on_cuda else 0

    @property
    def pixels_per_pass(self) -> int:
        """A CPU is quickest on what stays in its cache, and a GPU on all that its memory holds."""
        if not self.on_cuda:
            return _FULL_SIZE_IMAGE // 2
        return _FULL_SIZE_IMAGE * max(
            2, torch.cuda.get_device_properties(self.device).total_memory >> 32
        )

    def compile(self, function: Callable[..., Any]) -> Any:
        """For fixed shapes, and on a GPU with CUDA graphs."""
        return torch.compile(function, dynamic=False, options={"triton.cudagraphs": self.on_cuda})

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            torch.device(self.device).type, torch.bfloat16, enabled=self.precision == "bf16"
        )


class Side(Protocol):
    """Weights are exchanged under our names, and answers are raw: the harness does all scoring."""

    def __init__(self, setup: Setup) -> None: ...

    def tensors(self) -> dict[str, Tensor]:
        """The live parameters and BN statistics."""

    def train(self, source: Source, start: State, step_log: StepLog) -> None:
        """Run the steps from `start.step` on, with its momentum and the live weights, reporting each to `step_log`."""

    def predict(
        self, source: Source, images: Sequence[int], for_training: bool = False
    ) -> Iterator[ImageDetections]:
        """Answers for `images`, in order. `for_training` asks an RPN for its training proposals."""

    def watch(self, source: Source, trace: Trace, replay: Trace) -> None:
        """Have `train` write the stages of its first step to `trace`, drawing the samples in `replay`."""

    def environment(self) -> dict[str, str]:
        """Anything more that the run's record should say."""


def set_kernel_rules(setup: Setup) -> None:
    # PyTorch would let cuDNN compute "fp32" convolutions in TF32.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    # Each new shape starts a search, which pays only when there are few shapes and many steps.
    torch.backends.cudnn.benchmark = setup.compiled and setup.variant != "stock"
    if setup.compiled:
        torch._dynamo.config.recompile_limit = (
            64  # a graph for each canvas, where the default stops at 8
        )


def copy_into(tensors: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
    with torch.no_grad():
        for name, tensor in tensors.items():
            tensor.copy_(weights[name])


def load_into(tensors: dict[str, Tensor], model_file: Path) -> None:
    """A detector's file also serves as the RPN inside it."""
    weights = load_model(model_file)[1].weights
    if not any(name.startswith("roi_head.") for name in tensors):
        weights = {
            name: values for name, values in weights.items() if not name.startswith("roi_head.")
        }
    check_fit(weights, {name: tensor.shape for name, tensor in tensors.items()}, model_file)
    copy_into(tensors, weights)


def allocate_gradients(model: torch.nn.Module) -> None:
    """A CUDA graph writes every pass's gradients to the same place, so they must be added to
    tensors that lie outside it."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)


def restore_momentum(
    optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor], start: State
) -> None:
    for name, values in start.momentum.items():
        optimiser.state[tensors[name]]["momentum_buffer"] = torch.empty_like(tensors[name]).copy_(
            values
        )


def current_state(optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor], step: int) -> State:
    buffers = {
        name: optimiser.state.get(tensor, {}).get("momentum_buffer")
        for name, tensor in tensors.items()
    }
    return State(
        tensors, {name: buffer for name, buffer in buffers.items() if buffer is not None}, step
    )
