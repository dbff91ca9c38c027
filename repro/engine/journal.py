"""Watches any side's training: one timer, one log, one stop on a non-finite loss, one kind of checkpoint."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path

from repro.engine.checkpoint import ModelCard, State, load_model, save_model
from repro.errors import RunError
from repro.files import write_text


class Journal:
    def __init__(
        self, folder: Path, card: ModelCard, checkpoint_seconds: float, on_step: Callable[[int], None]
    ) -> None:
        self.log, self.checkpoint = folder / "log.jsonl", folder / "checkpoint.safetensors"
        self.card, self.checkpoint_seconds, self.on_step = card, checkpoint_seconds, on_step
        self.stop_requested = False
        self.start_clock()

    def resume(self) -> State | None:
        """The last checkpoint, if any. The log is cut back to it."""
        state = load_model(self.checkpoint)[1] if self.checkpoint.exists() else None
        lines = self.log.read_text().splitlines(keepends=True) if self.log.exists() else []
        write_text(self.log, "".join(lines[: state.step if state else 0]))
        return state

    def start_clock(self) -> None:
        self._step_began = self._last_saved = time.perf_counter()

    def step_done(self, step: int, losses: dict[str, float], rate: float, state: Callable[[], State]) -> None:
        """Call after the update of `step`, counted from 0. Reading the losses has waited for the device."""
        now = time.perf_counter()
        if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
            kept = f"The last good checkpoint is {self.checkpoint}." if self.checkpoint.exists() else ""
            raise RunError(
                f"The loss is not finite at step {step + 1} ({', '.join(broken)}; rate {rate:g}). "
                f"Lower train.rate or lengthen train.warmup_steps. {kept}"
            )
        entry = {"step": step + 1, "seconds": now - self._step_began, "rate": rate, "losses": losses}
        with self.log.open("a") as log:
            log.write(json.dumps(entry) + "\n")
        if self.stop_requested or now - self._last_saved >= self.checkpoint_seconds:
            self.save(state())
        if self.stop_requested:
            raise KeyboardInterrupt
        self.on_step(step + 1)
        self._step_began = time.perf_counter()

    def save(self, state: State) -> None:
        if state.is_finite():
            save_model(self.checkpoint, self.card, state)
        self._last_saved = time.perf_counter()
