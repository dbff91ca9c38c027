"""A run that is only timed. Its steps go to the log, and its memory and FLOPs are returned."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
lazy import resource

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode
lazy import psutil

from repro.backend import ranks
from repro.backend.actions import Actions
from repro.backend.device import Device
from repro.backend.live_state import copy_into
from repro.files import write_text


def measure(actions: Actions) -> dict[str, float]:
    """Counting FLOPs slows a step down, so it takes one more after the timed ones."""
    spec = actions.spec
    assert spec.timing is not None
    timed_steps, counts_flops, _ = spec.timing
    device = Device(spec.device, spec.precision)
    measured = {}
    counter = FlopCounterMode(display=False)
    with ExitStack() as counting:

        def after_step(done: int, _: object = None) -> None:
            if done == timed_steps:
                measured["peak_memory_bytes"] = _peak_memory(device)
                if counts_flops:
                    counting.enter_context(torch.compiler.set_stance("force_eager"))
                    counting.enter_context(counter)

        if spec.action == "train":
            actions.step_log.watchers.append(after_step)
            actions.run_steps()
        else:
            _predict(actions, timed_steps + counts_flops, after_step)
    if counts_flops:
        [measured["flops_per_step"]] = ranks.summed([counter.get_total_flops()])
        measured["peak_flops_per_s"] = _peak_rate(device) * ranks.count()
    return measured


def _predict(actions: Actions, count: int, after_image: Callable[[int], None]) -> None:
    copy_into(actions.implementation.tensors(), actions.starting_state().weights)
    source = actions.sources["val"]
    images = [step % len(source.split) for step in range(count)]
    clock = actions.step_log.clock
    entries = []
    clock.restart()
    # Each answer has been read back to the host, so the device has finished it.
    for done, _ in enumerate(actions.implementation.predict(source, images), start=1):
        entries.append({"step": done, **clock.read()})
        actions.show_progress("predicting", done, count)
        after_image(done)
        clock.restart()
    write_text(actions.step_log.file, "".join(json.dumps(entry) + "\n" for entry in entries))


def _peak_memory(device: Device) -> float:
    if device.is_cuda:
        return torch.cuda.max_memory_reserved(device.name)
    if sys.platform == "win32":  # which has no `resource`
        return psutil.Process().memory_info().peak_wset
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _peak_rate(device: Device) -> float:
    """FLOPs a second in a large convolution or a large matrix product, whichever is higher."""
    dtype = torch.bfloat16 if device.precision == "bf16" else torch.float32
    random = partial(torch.randn, dtype=dtype, device=device.name)
    size = 8192 if device.is_cuda else 1024
    matrix = random(size, size)
    maps = random(size // 512, 256, 64, 64).contiguous(memory_format=torch.channels_last)
    kernel = random(256, 256, 3, 3).contiguous(memory_format=torch.channels_last)
    trials = [
        (partial(torch.mm, matrix, matrix), 2 * size**3),
        (partial(F.conv2d, maps, kernel), 2 * len(maps) * 62 * 62 * kernel.numel()),
    ]
    best = 0.0
    for operation, flops in trials * 8:
        began = time.perf_counter()
        results = [operation() for _ in range(3)]
        results[-1][..., 0].cpu()  # waits for the device
        best = max(best, 3 * flops / (time.perf_counter() - began))
    return best
