"""The files in a run's folder."""

from pathlib import Path

SPEC = "job.json"
OUTCOME = "outcome.json"
RECORD = "record.json"
LOG = "log.jsonl"
VALIDATION = "validation.jsonl"
WORKER_OUTPUT = "worker.log"
WORKER_LOCK = "worker.lock"  # the worker of a command that was killed may be in its last step
CHECKPOINT = "checkpoint.safetensors"
WEIGHTS = "weights.safetensors"
PREDICTIONS = "predictions.npz"
START_PREDICTIONS = "predictions-step0.npz"
LEVELS = "levels.npy"  # of the anchor behind each of an RPN's predictions
TRACE = "trace.safetensors"


def proposals_file(folder: Path, split: str) -> Path:
    return folder / f"proposals-{split}.npy"
