"""What a worker is asked to do, and the files of a run's folder."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from repro.errors import InputError, RunError
from repro.recipe import Recipe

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
    "time",  # train, and keep only the log
]


def proposals_file(folder: Path, split: str) -> Path:
    return folder / f"proposals-{split}.npy"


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
    tuned: bool = True
    checkpoint_seconds: float = 120


class Outcome(BaseModel, frozen=True):
    """A worker's last word."""

    error: str | None = None
    exit_status: int = 0
    environment: dict[str, str] = {}

    def check(self, label: str) -> None:
        if self.error:
            raise (InputError if self.exit_status == InputError.exit_status else RunError)(f"{label}: {self.error}")
