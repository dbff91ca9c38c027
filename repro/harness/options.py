"""The choices that most commands share."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from repro.catalog import Catalog
from repro.data.layouts import DataSource
from repro.errors import InputError
from repro.metrics.coco import Scorer
from repro.runs import cluster
from repro.runs.environment import choose_device
from repro.runs.job import Precision


@dataclass(frozen=True)
class Options:
    data: Path | None = None
    recipe: str = "paper"
    profile: str | None = None
    overrides: Sequence[str] = ()
    anchors: str | None = None  # a named set, or a file
    train_annotations: Path | None = None
    train_images: Path | None = None
    val_annotations: Path | None = None
    val_images: Path | None = None
    val_share: float | None = None
    rescale: bool = False
    precision: Precision = "fp32"
    device: str = "auto"
    nproc: int = 1
    compile: Literal["auto", "on", "off"] = "auto"
    out: Path | None = None
    scorer: Scorer = "hotcoco"
    checkpoint_seconds: float = 120
    resume: Sequence[str] = ()  # names of runs to carry on with although the code has changed
    tensorboard: bool = False
    stated: Sequence[str] = ()  # the fields that the command line set

    @property
    def source(self) -> DataSource:
        return DataSource(**{field.name: getattr(self, field.name) for field in fields(DataSource)})

    @property
    def ranks(self) -> int:
        if cluster.size() > 1 and self.nproc > 1:
            raise InputError("torchrun has already chosen the ranks, so leave out --nproc.")
        return max(self.nproc, cluster.size())

    def chosen_device(self) -> str:
        return choose_device(self.device, self.nproc)

    def catalog(self) -> Catalog:
        profile = self.profile or ("quick" if self.source.is_given else "demo")
        return Catalog.load(self.recipe, profile, self.overrides, self.anchors)
