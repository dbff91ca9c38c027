"""Our training loop."""

import sys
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
from repro.model.detector import Batch, Detector
from repro.settings.recipe import Train
from repro.user_code.trial import refuse_unreached

_NORMS = (FrozenNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)


def train(model: Detector, batches: Batches, seed: int, start: State, step_log: StepLog) -> None:
    trainer = Trainer(model, batches, seed, start)
    while not trainer.run(step_log):
        print(f"Out of memory at step {trainer.step + 1}; passes get smaller.", file=sys.stderr)


class Trainer:
    def __init__(self, model: Detector, batches: Batches, seed: int, start: State) -> None:
        self.model = model.train()
        self.settings = model.recipe.train
        self.batches = batches
        self.seed = seed
        self.step = self.first_step = start.step
        if model.pyramid is not None and model.roi_head is None:
            model.pyramid_is_sparse = sparse_route.is_exact(model.pyramid, model.backbone_channels)
        self.network = _network(model, batches)
        self.optimiser = _optimiser(model, self.settings)
        self.tensors = model.state_dict(keep_vars=True)
        restore_momentum(self.optimiser, self.tensors, start)

    def run(self, step_log: StepLog) -> bool:
        """The steps that are left. False if one must be done again, in smaller passes."""
        plan = Plan(self.batches.source.split, self.model.recipe, self.seed)
        steps = range(self.step, self.settings.steps)
        order = (_views_of_this_rank(plan.groups(step)) for step in steps)
        step_log.clock.restart()
        for passes in feed(self.batches, order, step_log.clock):
            try:
                totals = self._accumulate_gradients(passes)
            except torch.OutOfMemoryError:
                # Other ranks may be waiting for this one's gradients already.
                if ranks.count() > 1 or not self.batches.pass_size.shrink(len(passes[0].sizes)):
                    raise
                self.optimiser.zero_grad(set_to_none=not self.batches.compiled)
                return False
            rate = self._update()

            values = torch.stack(list(totals.values())).tolist()  # the only wait for the device
            state = partial(current_state, self.optimiser, self.tensors, self.step + 1)
            step_log.step_done(self.step, dict(zip(totals, values, strict=True)), rate, state)
            self.step += 1
        return True

    def _accumulate_gradients(self, passes: list[Batch]) -> dict[str, Tensor]:
        """Returns this rank's part of the step's losses."""
        if not self.model.training:  # it has been validated
            self.model.train()
        if self.model.recipe.has_users_parts:  # dropout then repeats when a run is resumed
            [seed] = np.random.SeedSequence([self.seed, self.step, ranks.rank()]).generate_state(1)
            torch.manual_seed(seed)
        # A rank beyond the last group joins the reduction too: it repeats a group, with no weight.
        groups = self.settings.groups
        group_weight = 1 / groups if ranks.rank() < groups else 0

        totals: dict[str, Any] = defaultdict(float)
        for batch in passes:
            reduces_later = ranks.count() > 1 and batch is not passes[-1]
            with self.network.no_sync() if reduces_later else nullcontext():
                with self.batches.device.autocast():
                    losses = self.network(batch)
                losses = {name: loss * group_weight for name, loss in losses.items()}
                total = torch.stack(list(losses.values())).sum()
                (total * ranks.count()).backward()  # DDP takes the ranks' mean
            for name, loss in losses.items():
                totals[name] += loss.detach()
        return totals

    def _update(self) -> float:
        """Returns the rate."""
        if self.step == self.first_step:
            refuse_unreached(self.model.named_parameters())
        rate = self.settings.rate_at(self.step)
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group["rate_factor"]
        if self.settings.clip_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip_norm)
        self.optimiser.step()
        self.optimiser.zero_grad(set_to_none=not self.batches.compiled)
        return rate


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
