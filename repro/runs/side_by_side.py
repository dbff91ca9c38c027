"""Keeps every slot busy with a run whose needs have ended."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from repro.backend.spec import RunSpec
from repro.runs.process import STOPPING
from repro.runs.progress import messages
from repro.runs.slot import Slot


def run_side_by_side(
    specs: Sequence[RunSpec],
    slots: Sequence[Slot],
    do: Callable[[RunSpec, Slot], None],
    after_each: Callable[[RunSpec], None],
) -> None:
    """Earlier specs go first, and each is listed after its needs. Any error stops all slots.

    `do` is called in a thread, which mostly waits for a worker, and `after_each` in this one.
    """
    if len(slots) == 1:
        for spec in specs:
            do(spec, slots[0])
            after_each(spec)
        return

    waiting = list(specs)
    free_slots = list(slots)
    running: dict[Future[None], tuple[RunSpec, Slot]] = {}

    def fill_free_slots() -> None:
        unfinished = {spec.folder for spec in waiting}
        unfinished |= {spec.folder for spec, _ in running.values()}
        ready = [spec for spec in waiting if unfinished.isdisjoint(n.folder for n in spec.needs)]
        for spec in ready[: len(free_slots)]:
            waiting.remove(spec)
            slot = free_slots.pop()
            running[threads.submit(do, spec, slot)] = spec, slot

    with ThreadPoolExecutor(len(slots)) as threads:
        try:
            fill_free_slots()
            while running:
                ended = wait(running, return_when=FIRST_COMPLETED).done.pop()
                spec, slot = running.pop(ended)
                ended.result()
                free_slots.append(slot)
                fill_free_slots()
                after_each(spec)
        except BaseException:
            for slot in slots:
                slot.stop()
            messages.print(STOPPING)
            raise
