"""Our training loop."""

from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from repro.backend import ranks
from repro.backend.checkpoint import State
from repro.backend.live_state import allocate_gradients, current_state, restore_momentum
from repro.backend.step_log import StepLog
from repro.data.plan import Plan, View
from repro.engine import sparse_route
from repro.engine.feed import feed
from repro.engine.loader import Batches
from repro.model.backbone import FrozenNorm
from repro.model.detector import Detector
from repro.settings.recipe import Train
from repro.user_code.trial import refuse_unreached

_NORMS = (FrozenNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)


def train(model: Detector, batches: Batches, seed: int, start: State, step_log: StepLog) -> None:
    settings = model.recipe.train
    tensors = model.state_dict(keep_vars=True)
    if model.pyramid is not None and model.roi_head is None:
        model.pyramid_is_sparse = sparse_route.is_exact(model.pyramid, model.backbone_channels)
    network = _network(model.train(), batches)
    optimiser = _optimiser(model, settings)
    restore_momentum(optimiser, tensors, start)

    steps = range(start.step, settings.steps)
    plan = Plan(batches.source.split, model.recipe, seed)
    order = (_views_of_this_rank(plan.groups(step)) for step in steps)
    # A rank beyond the last group still joins the reduction: it repeats a group, with no weight.
    group_weight = 1 / settings.groups if ranks.rank() < settings.groups else 0

    step_log.clock.restart()
    for step, passes in zip(steps, feed(batches, order, step_log.clock), strict=True):
        if not model.training:  # it has been validated
            model.train()
        if model.recipe.has_users_parts:  # dropout then repeats when a run is resumed
            torch.manual_seed(
                np.random.SeedSequence([seed, step, ranks.rank()]).generate_state(1)[0]
            )
        totals: dict[str, Any] = defaultdict(float)
        for batch in passes:
            reduces_later = ranks.count() > 1 and batch is not passes[-1]
            with network.no_sync() if reduces_later else nullcontext():
                with batches.device.autocast():
                    losses = {name: loss * group_weight for name, loss in network(batch).items()}
                total = torch.stack(list(losses.values())).sum()
                (total * ranks.count()).backward()  # DDP takes the ranks' mean
            for name, loss in losses.items():
                totals[name] += loss.detach()

        if step == start.step:
            refuse_unreached(model.named_parameters())
        rate = settings.rate_at(step)
        for group in optimiser.param_groups:
            group["lr"] = rate * group["rate_factor"]
        if settings.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        optimiser.step()
        optimiser.zero_grad(set_to_none=not batches.compiled)

        values = torch.stack(list(totals.values())).tolist()  # the step's only wait for the device
        state = partial(current_state, optimiser, tensors, step + 1)
        step_log.step_done(step, dict(zip(totals, values, strict=True)), rate, state)


def _views_of_this_rank(groups: list[list[View]]) -> list[View]:
    first = ranks.rank() % len(groups)
    return [view for group in groups[first :: ranks.count()] for view in group]


def _network(model: Detector, batches: Batches) -> Any:
    network: Any = model
    if ranks.count() > 1:
        network = DistributedDataParallel(
            model, forward_sync_buffers=False, gradient_as_bucket_view=True
        )
    if batches.compiled:
        allocate_gradients(model)
        network = batches.device.compile(network)
    return network


def _optimiser(model: nn.Module, settings: Train) -> torch.optim.Optimizer:
    weights: list[Tensor] = []
    biases: list[Tensor] = []
    for name, parameter in model.named_parameters():
        owner, _, kind = name.rpartition(".")
        is_bias = kind == "bias" and not isinstance(model.get_submodule(owner), _NORMS)
        if parameter.requires_grad:
            (biases if is_bias else weights).append(parameter)
    bias_decay = settings.weight_decay * settings.bias_decay_factor
    groups = [
        {"params": weights, "rate_factor": 1, "weight_decay": settings.weight_decay},
        {"params": biases, "rate_factor": settings.bias_rate_factor, "weight_decay": bias_decay},
    ]
    if settings.optimiser == "adamw":
        return torch.optim.AdamW(groups, settings.rate, (settings.momentum, 0.999), fused=True)
    return torch.optim.SGD(groups, lr=settings.rate, momentum=settings.momentum, fused=True)
