"""A few real training steps and predictions of any side, with every stage recorded."""

import json
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from repro.backend.checkpoint import State
from repro.backend.interface import Side, Source, Trace, copy_into
from repro.backend.step_log import StepLog
from repro.settings.recipe import Recipe


def trace_side(
    side: Side,
    recipe: Recipe,
    train: Source,
    val: Source,
    start: State,
    step_log: StepLog,
    replay: Trace,
) -> Trace:
    trace: Trace = {}
    copy_into(side.tensors(), start.weights)
    # An RPN alone also stores proposals for a Fast R-CNN to train on, with settings of their own.
    stages = (
        {"detections": False}
        if recipe.has_roi_head
        else {"proposals": False, "training proposals": True}
    )
    with _ties_broken(side):
        for stage, for_training in stages.items():
            for image, found in enumerate(side.predict(val, range(len(val.split)), for_training)):
                trace[f"{stage}/{image}"] = torch.from_numpy(np.column_stack(found))

    def record_gradients(*_: Any) -> None:
        for name, tensor in side.tensors().items():
            if tensor.grad is not None:
                trace.setdefault(f"gradients/{name}", tensor.grad.clone())

    side.watch(train, trace, replay)
    with register_optimizer_step_pre_hook(record_gradients):
        side.train(train, start, step_log)

    for name, value in json.loads(step_log.log.read_text().splitlines()[0])["losses"].items():
        trace[f"{'RPN' if name.startswith('rpn') else 'RoI'} losses/{name}"] = torch.tensor(
            [value], dtype=torch.float64
        )
    # The change, since next to the weights themselves any few updates are too small to see.
    for name, tensor in side.tensors().items():
        trace[f"weights/{name}"] = tensor.detach().cpu() - start.weights[name]
    return {key: values.cpu().contiguous() for key, values in trace.items()}


def _ties_broken(side: Side) -> AbstractContextManager[Any]:
    """Add the same faint noise to every side's pyramid. Upsampling repeats cells, so that scores tie, and
    the last bit of rounding would decide which box survives NMS."""
    outputs = {
        id(tensor) for name, tensor in side.tensors().items() if name.startswith("pyramid.output.")
    }

    def add_noise(module: nn.Module, _: Any, maps: Tensor) -> Any:
        if id(getattr(module, "weight", None)) not in outputs:
            return None
        return maps + 1e-7 * torch.rand(
            maps.shape[1:], generator=torch.Generator().manual_seed(0)
        ).to(maps)

    return nn.modules.module.register_module_forward_hook(add_noise)
