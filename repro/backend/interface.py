"""What an implementation must offer. Ours is one, and MMDetection is another."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from repro.backend.checkpoint import State
from repro.backend.source import Source
from repro.backend.spec import RunSpec
from repro.backend.step_log import Clock, StepLog
from repro.data.split import ImageDetections

type Trace = dict[str, Tensor]  # "stage/part" -> values


class Implementation(Protocol):
    """Weights are exchanged under our names. Answers are raw boxes, and one scorer judges all."""

    def __init__(self, spec: RunSpec, clock: Clock) -> None:
        """Build the model. Every loader is to be read through `clock.loading`."""

    def tensors(self) -> dict[str, Tensor]:
        """The live parameters and batch norm statistics."""

    def train(self, source: Source, start: State, step_log: StepLog) -> None:
        """Run the steps from `start.step` on, with its momentum and the live weights, and report
        each to `step_log`."""

    def predict(
        self, source: Source, images: Sequence[int], for_training: bool = False
    ) -> Iterator[ImageDetections]:
        """Answers for `images`, in order. `for_training` asks an RPN for its training proposals.

        An RPN's labels are the levels of its proposals' anchors, or all 0 if it does not say. This
        is also called between the steps of `train`, and must then change nothing that follows.
        """

    def watch(self, source: Source, trace: Trace, replay: Trace) -> None:
        """Have `train` write its first step's stages to `trace`, with the samples of `replay`."""

    def environment(self) -> dict[str, str]:
        """Anything more that the run's record should say."""
