"""Our training loop."""

from collections import defaultdict
from functools import partial
from itertools import islice, tee

import torch
from torch import Tensor, nn

from repro.data.plan import Plan, View
from repro.engine.checkpoint import State
from repro.engine.journal import Journal
from repro.engine.loader import Batches, load
from repro.engine.side import Setup, Source, current_state, restore_momentum
from repro.model.backbone import FrozenNorm
from repro.model.detector import Detector
from repro.recipe import Train

_PIXELS_PER_PASS = 2 * 800 * 1344  # bounds memory; a step is the same function however it is cut into passes


def train(model: Detector, setup: Setup, source: Source, start: State, journal: Journal) -> None:
    settings, tensors = setup.recipe.train, model.state_dict(keep_vars=True)
    optimiser = _sgd(model, settings)
    restore_momentum(optimiser, tensors, start)
    steps, plan = range(start.step, settings.steps), Plan(source.split, setup.recipe, setup.seed)
    for_loader, for_loop = tee(_passes(plan.groups(step)) for step in steps)
    order = (views for passes in for_loader for views in passes)
    batches = iter(load(Batches(setup.recipe, source.split, source.proposals, training=True), order, setup))
    groups_per_step = settings.batch // settings.images_per_loss

    journal.start_clock()
    for step, passes in zip(steps, for_loop, strict=True):
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
        for batch in islice(batches, len(passes)):
            with setup.autocast():
                losses = {name: loss / groups_per_step for name, loss in model(batch).items()}
            torch.stack(list(losses.values())).sum().backward()
            for name, loss in losses.items():
                totals[name] = totals[name] + loss.detach()

        rate = settings.rate_at(step)
        for group in optimiser.param_groups:
            group["lr"] = rate * group["rate_factor"]
        optimiser.step()
        optimiser.zero_grad()
        state = partial(current_state, optimiser, tensors, step + 1)
        journal.step_done(step, {name: total.item() for name, total in totals.items()}, rate, state)


def _passes(groups: list[list[View]]) -> list[list[View]]:
    """Join groups of images into as few forward passes as their canvases and memory allow."""
    passes = [list(groups[0])]
    for group in groups[1:]:
        height, width = group[0].canvas
        fits = (len(passes[-1]) + len(group)) * height * width <= _PIXELS_PER_PASS
        if fits and passes[-1][0].canvas == group[0].canvas:
            passes[-1] += group
        else:
            passes.append(list(group))
    return passes


def _sgd(model: nn.Module, settings: Train) -> torch.optim.SGD:
    weights: list[Tensor] = []
    biases: list[Tensor] = []
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad:
                (biases if name == "bias" and not isinstance(module, FrozenNorm) else weights).append(parameter)
    bias_decay = settings.weight_decay * settings.bias_decay_factor
    groups = [
        {"params": weights, "rate_factor": 1, "weight_decay": settings.weight_decay},
        {"params": biases, "rate_factor": settings.bias_rate_factor, "weight_decay": bias_decay},
    ]
    return torch.optim.SGD(groups, lr=settings.rate, momentum=settings.momentum, fused=True)
