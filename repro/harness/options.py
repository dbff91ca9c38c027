"""The choices that most commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repro.catalog import Catalog
from repro.metrics.coco import Scorer
from repro.runs.job import Precision


@dataclass(frozen=True)
class Options:
    data: Path | None = None
    recipe: str = "paper"
    profile: str | None = None
    overrides: Sequence[str] = ()
    precision: Precision = "fp32"
    device: str = "auto"
    out: Path | None = None
    scorer: Scorer = "hotcoco"
    checkpoint_seconds: float = 120
    resume: Sequence[str] = ()  # names of runs to carry on with although the code has changed

    def catalog(self) -> Catalog:
        return Catalog.load(self.recipe, self.profile or ("quick" if self.data else "demo"), self.overrides)
