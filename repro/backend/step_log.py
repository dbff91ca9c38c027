"""Watches any side's training: one timer, one log, one stop on a non-finite loss, one kind of checkpoint."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError

from repro.backend import ranks
from repro.backend.card import ModelCard
from repro.backend.checkpoint import State, load_model, save_model
from repro.errors import DivergedError, RunError, listing
from repro.files import write_text


class Clock:
    """Times steps, and how much of each was spent waiting for the loader."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._began, self._loading = time.perf_counter(), 0.0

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
    watchers: list[Callable[[int, dict[str, float]], None]] = field(
        default_factory=list
    )  # of steps done and losses
    stop_requested: bool = False

    def __post_init__(self) -> None:
        self.log, self.checkpoint = (
            self.folder / "log.jsonl",
            self.folder / "checkpoint.safetensors",
        )
        self._last_saved = time.perf_counter()

    def resume(self) -> State | None:
        """The last checkpoint, if any. The log is cut back to it."""
        state = load_model(self.checkpoint)[1] if self.checkpoint.exists() else None
        if ranks.rank() == 0:
            lines = self.log.read_text().splitlines(keepends=True) if self.log.exists() else []
            write_text(self.log, "".join(lines[: state.step if state else 0]))
        return state

    def step_done(
        self, step: int, losses: dict[str, float], rate: float, state: Callable[[], State]
    ) -> None:
        """Call after the update of `step`, counted from 0, with this rank's part of the losses.

        Reading them has waited for the device, and summing them waits for the slowest rank.
        """
        *totals, stopping = ranks.summed([*losses.values(), self.stop_requested])
        losses, times = dict(zip(losses, totals, strict=True)), self.clock.read()
        if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
            raise DivergedError(
                f"The loss is not finite at step {step + 1} ({', '.join(broken)}; rate {rate:g}; "
                f"images {listing(self.files_of_step(step), 16)}). "
                f"Lower train.rate or lengthen train.warmup_steps. {self._what_is_kept()}"
            )
        if ranks.rank() == 0:
            try:
                with self.log.open("a") as log:
                    log.write(
                        json.dumps({"step": step + 1, **times, "rate": rate, "losses": losses})
                        + "\n"
                    )
                if stopping or time.perf_counter() - self._last_saved >= self.checkpoint_seconds:
                    self._save(state())
            except (OSError, SafetensorError) as error:
                raise RunError(
                    f"Cannot write to {self.folder}: {error}. {self._what_is_kept()}"
                ) from error
        if stopping:
            ranks.wait_for_all()  # torchrun ends every rank once one has gone, so the checkpoint must be whole
            raise KeyboardInterrupt
        for watcher in self.watchers:
            watcher(step + 1, losses)
        self.clock.restart()

    def _save(self, state: State) -> None:
        if state.is_finite():
            save_model(self.checkpoint, self.card, state)
        self._last_saved = time.perf_counter()

    def _what_is_kept(self) -> str:
        return f"The last good checkpoint is {self.checkpoint}." if self.checkpoint.exists() else ""
