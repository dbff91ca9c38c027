"""Our implementation, as one side of a comparison."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from repro.backend.checkpoint import State
from repro.backend.interface import Setup, Source, Trace
from repro.backend.step_log import StepLog
from repro.data.split import ImageDetections
from repro.engine.predict import build_model, predict
from repro.engine.probe import Probe
from repro.engine.train import train


class Ours:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.model = setup, build_model(setup)

    def tensors(self) -> dict[str, Tensor]:
        return self.model.state_dict(keep_vars=True)

    def train(self, source: Source, start: State, step_log: StepLog) -> None:
        train(self.model, self.setup, source, start, step_log)

    def predict(
        self, source: Source, images: Sequence[int], for_training: bool = False
    ) -> Iterator[ImageDetections]:
        return predict(self.model, self.setup, source, images, for_training)

    def watch(self, source: Source, trace: Trace, replay: Trace) -> None:
        Probe(self.model, self.setup, source, trace)

    def environment(self) -> dict[str, str]:
        return {}
