"""Our training loop."""

from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from repro.backend import ranks
from repro.backend.checkpoint import State
from repro.backend.interface import (
    Setup,
    Source,
    allocate_gradients,
    current_state,
    restore_momentum,
)
from repro.backend.step_log import StepLog
from repro.data.plan import Plan
from repro.engine.feed import feed
from repro.engine.loader import Batches
from repro.model.backbone import FrozenNorm
from repro.model.detector import Detector
from repro.settings.recipe import Train


def train(model: Detector, setup: Setup, source: Source, start: State, step_log: StepLog) -> None:
    settings, tensors = setup.recipe.train, model.state_dict(keep_vars=True)
    network, optimiser = _network(model, setup), _sgd(model, settings)
    restore_momentum(optimiser, tensors, start)
    steps, plan = range(start.step, settings.steps), Plan(source.split, setup.recipe, setup.seed)
    # A rank beyond the last group still takes part in the reduction: it repeats a group, with no weight.
    share = 1 / settings.groups if ranks.rank() < settings.groups else 0
    order = (
        list(chain(*plan.groups(step)[ranks.rank() % settings.groups :: ranks.count()]))
        for step in steps
    )

    setup.clock.restart()
    for step, passes in zip(
        steps, feed(Batches(setup, source, training=True), order, setup), strict=True
    ):
        totals: dict[str, Any] = defaultdict(float)
        for batch in passes:
            with (
                network.no_sync()
                if ranks.count() > 1 and batch is not passes[-1]
                else nullcontext()
            ):
                with setup.autocast():
                    losses = {name: loss * share for name, loss in network(batch).items()}
                (
                    torch.stack([*losses.values()]).sum() * ranks.count()
                ).backward()  # DDP takes the ranks' mean
            for name, loss in losses.items():
                totals[name] += loss.detach()

        rate = settings.rate_at(step)
        for group in optimiser.param_groups:
            group["lr"] = rate * group["rate_factor"]
        optimiser.step()
        optimiser.zero_grad(set_to_none=not setup.compiled)
        values = torch.stack(list(totals.values())).tolist()  # the step's only wait for the device
        state = partial(current_state, optimiser, tensors, step + 1)
        step_log.step_done(step, dict(zip(totals, values, strict=True)), rate, state)


def _network(model: Detector, setup: Setup) -> Any:
    network: Any = model
    if ranks.count() > 1:
        network = DistributedDataParallel(
            model, forward_sync_buffers=False, gradient_as_bucket_view=True
        )
    if not setup.compiled:
        return network
    allocate_gradients(model)
    return setup.compile(network)


def _sgd(model: nn.Module, settings: Train) -> torch.optim.SGD:
    weights: list[Tensor] = []
    biases: list[Tensor] = []
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad:
                (
                    biases if name == "bias" and not isinstance(module, FrozenNorm) else weights
                ).append(parameter)
    bias_decay = settings.weight_decay * settings.bias_decay_factor
    groups = [
        {"params": weights, "rate_factor": 1, "weight_decay": settings.weight_decay},
        {"params": biases, "rate_factor": settings.bias_rate_factor, "weight_decay": bias_decay},
    ]
    return torch.optim.SGD(groups, lr=settings.rate, momentum=settings.momentum, fused=True)
