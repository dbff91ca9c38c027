"""A few real training steps and predictions of any implementation, with every stage recorded."""

import json
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from repro.backend.checkpoint import State
from repro.backend.interface import Implementation, Trace
from repro.backend.live_state import copy_into
from repro.backend.source import Source
from repro.backend.step_log import StepLog


def trace_stages(
    implementation: Implementation,
    sources: dict[str, Source],
    start: State,
    step_log: StepLog,
    replay: Trace,
) -> Trace:
    tensors = implementation.tensors()
    copy_into(tensors, start.weights)
    trace = _predictions(implementation, sources["val"], step_log.card.recipe.has_roi_head)

    def record_gradients(*_: Any) -> None:
        for name, tensor in tensors.items():
            if tensor.grad is not None:
                trace.setdefault(f"gradients/{name}", tensor.grad.clone())

    implementation.watch(sources["train"], trace, replay)
    with register_optimizer_step_pre_hook(record_gradients):
        implementation.train(sources["train"], start, step_log)

    first_step = json.loads(step_log.file.read_text().splitlines()[0])
    for name, loss in first_step["losses"].items():
        stage = "RPN losses" if name.startswith("rpn") else "RoI losses"
        trace[f"{stage}/{name}"] = torch.tensor([loss], dtype=torch.float64)
    # The change, since next to the weights themselves any few updates are too small to see.
    for name, tensor in tensors.items():
        if tensor.is_floating_point():  # not batch norm's count of steps
            trace[f"weights/{name}"] = tensor.detach().cpu() - start.weights[name]
    return {key: values.cpu().contiguous() for key, values in trace.items()}


def _predictions(implementation: Implementation, source: Source, is_detector: bool) -> Trace:
    # An RPN alone also stores proposals for a Fast R-CNN to train on, with settings of their own.
    stages = ["detections"] if is_detector else ["proposals", "training proposals"]
    images = range(len(source.split))
    trace = {}
    with _ties_broken(implementation):
        for stage in stages:
            answers = implementation.predict(source, images, stage == "training proposals")
            for image, answer in enumerate(answers):
                if not is_detector:  # not every implementation says which level proposed a box
                    answer = answer._replace(labels=np.zeros_like(answer.labels))
                trace[f"{stage}/{image}"] = torch.from_numpy(np.column_stack(answer))
    return trace


def _ties_broken(implementation: Implementation) -> AbstractContextManager[Any]:
    """Add the same faint noise to every implementation's pyramid. Upsampling repeats cells, so
    scores tie, and the last bit of rounding would decide which box survives NMS."""
    tensors = implementation.tensors()
    outputs = {id(tensors[name]) for name in tensors if name.startswith("pyramid.output.")}

    def add_noise(module: nn.Module, _: Any, maps: Tensor) -> Any:
        if id(getattr(module, "weight", None)) not in outputs:
            return None
        noise = torch.rand(maps.shape[1:], generator=torch.Generator().manual_seed(0))
        return maps + 1e-7 * noise.to(maps)

    return nn.modules.module.register_module_forward_hook(add_noise)
