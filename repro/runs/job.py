"""What a worker is asked to do, and the files of a run's folder."""

import signal
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel

from repro.errors import InputError, RunError
from repro.settings.recipe import Recipe

JOB = "job.json"
OUTCOME = "outcome.json"
RECORD = "record.json"
LOG = "log.jsonl"
WORKER_OUTPUT = "worker.log"
WEIGHTS = "weights.safetensors"
PREDICTIONS = "predictions.npz"
TRACE = "trace.safetensors"

Precision = Literal["fp32", "bf16", "fp64"]
Action = Literal[
    "train",  # then predict on the validation split
    "predict",  # with the weights of `start_from`
    "propose",  # store an RPN's proposals for both splits
    "trace",  # record every stage of a few steps
]


def proposals_file(folder: Path, split: str) -> Path:
    return folder / f"proposals-{split}.npy"


class Timing(NamedTuple):
    """Makes a `train` or `predict` job keep only its log."""

    steps: int
    counts_flops: bool  # in one more step


class Job(BaseModel, frozen=True):
    impl: str
    action: Action
    recipe: Recipe
    seed: int
    device: str
    precision: Precision
    train_split: Path | None
    val_split: Path
    imagenet: Path | None = None
    start_from: Path | None = None  # a model file
    proposals: Path | None = None  # the folder of a `propose` run
    replay: Path | None = None  # another side's trace, whose samples to draw
    variant: Literal["tuned", "stock", "compiled-ops"] = "tuned"  # of a baseline
    compiled: bool = False
    nproc: int = 1
    timing: Timing | None = None
    tensorboard: bool = False
    checkpoint_seconds: float = 120


class Outcome(BaseModel, frozen=True):
    """A worker's last word."""

    error: str | None = None
    exit_status: int = 0
    lone_rank: int | None = None  # the rank that failed while others may have gone on
    environment: dict[str, str] = {}
    measured: dict[str, float] = {}

    @classmethod
    def of_dead_worker(cls, status: int, folder: Path, rank: int | None = None) -> Self:
        cause = (
            f"was ended by {signal.Signals(-status).name}"
            if status < 0
            else f"ended with status {status}"
        )
        guess = ", perhaps for lack of memory" * (status == -signal.SIGKILL)
        return cls(
            error=f"The worker {cause}{guess} (see {folder / WORKER_OUTPUT})",
            exit_status=1,
            lone_rank=rank,
        )

    def check(self, label: str) -> None:
        if self.error:
            where = label if self.lone_rank is None else f"{label}, rank {self.lone_rank}"
            raise (InputError if self.exit_status == InputError.exit_status else RunError)(
                f"{where}: {self.error}"
            )


def read_outcome(folder: Path) -> Outcome | None:
    return (
        Outcome.model_validate_json((folder / OUTCOME).read_bytes())
        if (folder / OUTCOME).exists()
        else None
    )
