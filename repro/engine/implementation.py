"""Our implementation, behind the interface that every implementation has."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from repro.backend import ranks
from repro.backend.checkpoint import State
from repro.backend.device import Device
from repro.backend.feature_cache import FeatureCache
from repro.backend.interface import Trace
from repro.backend.source import Source
from repro.backend.spec import RunSpec
from repro.backend.step_log import Clock, StepLog
from repro.data.split import ImageDetections
from repro.engine.loader import Batches
from repro.engine.predict import build_model, predict
from repro.engine.probe import Probe
from repro.engine.train import train


class Ours:
    def __init__(self, spec: RunSpec, clock: Clock) -> None:
        self.spec = spec
        self.clock = clock
        self.device = Device(spec.device, spec.precision)
        self.model = build_model(spec.recipe, len(spec.classes), self.device)
        if spec.feature_cache:
            backbone = self.model.backbone
            backbone.forward = FeatureCache(backbone.forward, spec.recipe.backbone_levels, spec)

    def tensors(self) -> dict[str, Tensor]:
        return self.model.state_dict(keep_vars=True)

    def train(self, source: Source, start: State, step_log: StepLog) -> None:
        train(self.model, self._batches(source, training=True), self.spec.seed, start, step_log)

    def predict(
        self, source: Source, images: Sequence[int], for_training: bool = False
    ) -> Iterator[ImageDetections]:
        if self.spec.recipe.references:  # each rank's batch norm has statistics of its own
            ranks.copy_from_first(self.model.buffers())
        batches = self._batches(source, training=False)
        # Inference is timed as a caller who waits for each image would have it.
        one_at_a_time = self.spec.timing is not None
        return predict(self.model, batches, images, self.clock, for_training, one_at_a_time)

    def watch(self, source: Source, trace: Trace, replay: Trace) -> None:
        Probe(self.model, self._batches(source, training=True), self.spec.seed, trace)

    def environment(self) -> dict[str, str]:
        return {}

    def _batches(self, source: Source, *, training: bool) -> Batches:
        compiled = training and self.spec.compiled
        return Batches(self.spec.recipe, source, self.device, training=training, compiled=compiled)
