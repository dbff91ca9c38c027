"""Our implementation, as one side of a comparison."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from repro.data.split import Found
from repro.engine.checkpoint import State
from repro.engine.journal import Journal
from repro.engine.predict import build_model, predict
from repro.engine.probe import Probe
from repro.engine.side import Setup, Source, Trace
from repro.engine.train import train


class Ours:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.model = setup, build_model(setup)

    def tensors(self) -> dict[str, Tensor]:
        return self.model.state_dict(keep_vars=True)

    def train(self, source: Source, start: State, journal: Journal) -> None:
        train(self.model, self.setup, source, start, journal)

    def predict(self, source: Source, images: Sequence[int], for_training: bool = False) -> Iterator[Found]:
        return predict(self.model, self.setup, source, images, for_training)

    def watch(self, source: Source, trace: Trace, replay: Trace) -> None:
        Probe(self.model, self.setup, source, trace)

    def environment(self) -> dict[str, str]:
        return {}
