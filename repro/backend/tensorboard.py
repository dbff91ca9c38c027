"""Live loss curves for TensorBoard."""

from collections.abc import Iterator
from contextlib import contextmanager

lazy from torch.utils.tensorboard import SummaryWriter

from repro.backend.step_log import StepLog


@contextmanager
def live_curves(step_log: StepLog, wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return

    writers: list[SummaryWriter] = []

    def write(step: int, losses: dict[str, float]) -> None:
        if not writers:  # `purge_step` hides what a killed run drew beyond its checkpoint
            writers.append(
                SummaryWriter(step_log.folder / "tensorboard", purge_step=step, flush_secs=5)
            )
        for name, value in losses.items():
            writers[0].add_scalar(f"loss/{name}", value, step)
        writers[0].add_scalar("rate", step_log.card.recipe.train.rate_at(step - 1), step)

    step_log.watchers.append(write)
    try:
        yield
    finally:
        for writer in writers:
            writer.close()
