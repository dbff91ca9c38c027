"""Watches any implementation's training: one timer, one log and one kind of checkpoint."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError

from repro.backend import ranks, run_files
from repro.backend.card import ModelCard
from repro.backend.checkpoint import State, load_model, save_model
from repro.errors import DivergedError, RunError, listing
from repro.files import write_text

type Watcher = Callable[[int, dict[str, float]], None]  # given the steps done and the last losses


class Clock:
    """Times steps, and how much of each was spent waiting for the loader."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._began = time.perf_counter()
        self._loading = 0.0

    def read(self) -> dict[str, float]:
        return {"seconds": time.perf_counter() - self._began, "loading": self._loading}

    def loading[Item](self, loader: Iterable[Item]) -> Iterator[Item]:
        asked = time.perf_counter()
        for item in loader:
            self._loading += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()


@dataclass
class StepLog:
    """Every rank keeps one, and only the first rank's writes."""

    folder: Path
    card: ModelCard
    clock: Clock
    checkpoint_seconds: float
    files_of_step: Callable[[int], list[str]]
    branch_step: int | None = None  # after which a checkpoint is due in any case
    watchers: list[Watcher] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.file = self.folder / run_files.LOG
        self.checkpoint = self.folder / run_files.CHECKPOINT
        self._last_saved = time.perf_counter()
        self._stop_requested = False

    def request_stop(self) -> None:
        """The run ends after the current step, with a checkpoint."""
        self._stop_requested = True

    def resume(self) -> State | None:
        """The last checkpoint, if any. The log is cut back to it."""
        state = load_model(self.checkpoint)[1] if self.checkpoint.exists() else None
        if ranks.rank() == 0:
            lines = self.file.read_text().splitlines(keepends=True) if self.file.exists() else []
            write_text(self.file, "".join(lines[: state.step if state else 0]))
        return state

    def step_done(
        self, step: int, losses: dict[str, float], rate: float, state: Callable[[], State]
    ) -> None:
        """Call after the update of `step`, counted from 0, with this rank's part of the losses.

        Reading them has waited for the device, and summing them waits for the slowest rank.
        """
        *totals, stopping = ranks.summed([*losses.values(), self._stop_requested])
        losses = dict(zip(losses, totals, strict=True))
        entry = {"step": step + 1, **self.clock.read(), "rate": rate, "losses": losses}
        self._refuse_non_finite(step, losses, rate)
        if ranks.rank() == 0:
            is_due = time.perf_counter() - self._last_saved >= self.checkpoint_seconds
            is_due = is_due or step + 1 == self.branch_step
            self._write(json.dumps(entry), state() if stopping or is_due else None)
        if stopping:
            # torchrun ends every rank once one has gone, so the checkpoint must be whole by then.
            ranks.wait_for_all()
            raise KeyboardInterrupt
        for watcher in self.watchers:
            watcher(step + 1, losses)
        self.clock.restart()

    def _refuse_non_finite(self, step: int, losses: dict[str, float], rate: float) -> None:
        if broken := [name for name, loss in losses.items() if not math.isfinite(loss)]:
            raise DivergedError(
                f"The loss is not finite at step {step + 1} ({', '.join(broken)}; rate {rate:g}; "
                f"images {listing(self.files_of_step(step), 16)}). "
                f"Lower train.rate or lengthen train.warmup_steps. {self._what_is_kept()}"
            )

    def _write(self, line: str, checkpoint: State | None) -> None:
        try:
            with self.file.open("a") as log:
                log.write(line + "\n")
            if checkpoint and checkpoint.is_finite():
                save_model(self.checkpoint, self.card, checkpoint)
                self._last_saved = time.perf_counter()
        except (OSError, SafetensorError) as error:
            message = f"Cannot write to {self.folder}: {error}. {self._what_is_kept()}"
            raise RunError(message) from error

    def _what_is_kept(self) -> str:
        return f"The last good checkpoint is {self.checkpoint}." if self.checkpoint.exists() else ""
