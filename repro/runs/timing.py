"""A job that is only timed. Its steps go to the log; memory, FLOPs and the device's peak are returned."""

import json
import resource
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from repro.backend import ranks
from repro.backend.interface import Setup, copy_into
from repro.files import write_text
from repro.runs.work import Work


def measure(work: Work) -> dict[str, float]:
    """Counting FLOPs slows a step down, so it takes one more after the timed ones."""
    assert work.job.timing is not None
    timed_steps, counts_flops = work.job.timing
    measured, counter = {}, FlopCounterMode(display=False)
    with ExitStack() as counting:

        def after_step(done: int, _: object = None) -> None:
            if done == timed_steps:
                measured["peak_memory_bytes"] = _peak_memory(work.setup)
                if counts_flops:
                    counting.enter_context(torch.compiler.set_stance("force_eager"))
                    counting.enter_context(counter)

        if work.job.action == "train":
            work.step_log.watchers.append(after_step)
            work.run_steps()
        else:
            _predict(work, timed_steps + counts_flops, after_step)
    if counts_flops:
        [measured["flops_per_step"]] = ranks.summed([counter.get_total_flops()])
        measured["peak_flops_per_s"] = _peak_rate(work.setup) * ranks.count()
    return measured


def _predict(work: Work, count: int, after_image: Callable[[int], None]) -> None:
    copy_into(work.side.tensors(), work.start().weights)
    clock, entries = work.setup.clock, []
    clock.restart()
    images = [step % len(work.sources["val"].split) for step in range(count)]
    # Each answer has been read back to the host, so the device has finished it.
    for done, _ in enumerate(work.side.predict(work.sources["val"], images), start=1):
        entries.append({"step": done, **clock.read()})
        work.report("predicting", done, count)
        after_image(done)
        clock.restart()
    write_text(work.step_log.log, "".join(json.dumps(entry) + "\n" for entry in entries))


def _peak_memory(setup: Setup) -> float:
    if setup.on_cuda:
        return torch.cuda.max_memory_reserved(setup.device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _peak_rate(setup: Setup) -> float:
    """FLOPs a second in a large convolution or a large matrix product, whichever the device is better at."""
    dtype, side = (
        torch.bfloat16 if setup.precision == "bf16" else torch.float32,
        8192 if setup.on_cuda else 1024,
    )
    matrix = torch.randn(side, side, dtype=dtype, device=setup.device)
    maps, kernel = (
        torch.randn(shape, dtype=dtype, device=setup.device).contiguous(
            memory_format=torch.channels_last
        )
        for shape in ((side // 512, 256, 64, 64), (256, 256, 3, 3))
    )
    trials = [
        (partial(torch.mm, matrix, matrix), 2 * side**3),
        (partial(F.conv2d, maps, kernel), 2 * len(maps) * 62 * 62 * kernel.numel()),
    ]
    best = 0.0
    for operation, flops in trials * 8:
        began = time.perf_counter()
        [operation() for _ in range(3)][-1].flatten(-1)[..., 0].cpu()
        best = max(best, 3 * flops / (time.perf_counter() - began))
    return best
