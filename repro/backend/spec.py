"""The run spec: all that a worker is told. It is hashed, stored and handed over as it is."""

from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from repro.backend import run_files
from repro.settings.recipe import Recipe

Precision = Literal["fp32", "bf16", "fp64"]
Variant = Literal["tuned", "stock", "compiled-ops"]  # of a baseline
Action = Literal[
    "train",  # then predict on the validation split
    "predict",  # with the weights of `start_from`
    "propose",  # store an RPN's proposals for both splits
    "trace",  # record every stage of a few steps
]


class Timing(NamedTuple):
    """Makes a `train` or `predict` run keep only its log."""

    steps: int
    counts_flops: bool  # in one more step
    waits_for_turn: bool = False  # after each report of progress, for a line on standard input


class RunSpec(BaseModel, frozen=True, extra="forbid"):
    """`repro.runs.key` says which of these fields make two runs the same."""

    label: str  # for messages
    row: str = ""
    folder: Path

    # What is computed
    impl: str
    variant: Variant = "tuned"
    code: str  # the digest of the implementation's code
    user_code: tuple[str, ...] = ()  # those of the user's classes that the recipe names
    action: Action
    recipe: Recipe
    seed: int = 0
    precision: Precision
    device: str

    # From what
    classes: tuple[str, ...]
    train_split: Path | None = None
    val_split: Path
    data_fingerprint: str = ""
    imagenet: Path | None = None
    imagenet_digest: str | None = None
    start_from: Path | None = None  # a model file
    proposals: Path | None = None  # the folder of a `propose` run
    needs: tuple[RunSpec, ...] = ()  # the runs that write those two
    replay: Path | None = None  # another implementation's trace, whose samples to draw

    # How
    nproc: int = 1
    compiled: bool = False  # train under torch.compile, with fixed shapes
    timing: Timing | None = None
    curve_steps: tuple[int, ...] = ()  # after which to validate while training
    curve_images: tuple[int, ...] = ()  # on these validation images
    feature_cache: Path | None = None  # a folder for a frozen backbone's features
    feature_cache_bytes: int = 0  # the most that it may hold
    branches: Path | None = None  # a folder shared with runs that differ by their length alone
    tensorboard: bool = False
    checkpoint_seconds: float = 120

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def with_needs(self) -> list[RunSpec]:
        """This run, after all that it builds on."""
        return [*(spec for needed in self.needs for spec in needed.with_needs()), self]

    @property
    def outputs(self) -> list[Path]:
        """What a finished `train` or `propose` run leaves."""
        if self.action == "propose":
            return [run_files.proposals_file(self.folder, split) for split in ("train", "val")]
        return [self.folder / run_files.WEIGHTS, self.folder / run_files.PREDICTIONS]
