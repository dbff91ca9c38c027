"""What each speed-up buys: `python benchmarks/speed_ups.py DATA_FOLDER`.

One real image at the `full` profile goes through the network with each speed-up switched off in
turn. Each such pass is set against the ordinary passes just before and after it, since a machine's
pace drifts. Workers keep freed memory, and so does this.
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.backend.device import Device
from repro.backend.live_state import copy_into
from repro.backend.source import Source
from repro.backend.weights import first_weights
from repro.data.plan import Plan
from repro.engine.loader import Batches
from repro.engine.predict import build_model
from repro.kernels import convolution, pointwise, winograd
from repro.model import backbone, roi_pooling, rpn
from repro.model.detector import Batch, Detector
from repro.model.rpn import AnchorSamples
from repro.runs.planner import Planner
from repro.runs.process import keep_freed_memory
from repro.settings.request import Request

REPEATS = 5
# The recipe, the row, and whether it is trained
WORKLOADS = {
    "RPN training": ("paper", "1c", True),
    "Faster R-CNN training": ("1x", "joint", True),
    "Faster R-CNN inference": ("1x", "joint", False),
}


def dense_rpn_losses(
    model: Detector, features: dict[int, Tensor], samples: AnchorSamples
) -> dict[str, Tensor]:
    return model.rpn.dense_losses(features, samples)


def dense_lone_rpn(model: Detector, batch: Batch, samples: AnchorSamples) -> dict[str, Tensor]:
    return dense_rpn_losses(model, model.features(batch), samples)


def unfolded_norm(norm: backbone.FrozenNorm, conv: nn.Conv2d, x: Tensor) -> Tensor:
    x = convolution.conv2d(x, conv.weight, torch.zeros(len(conv.weight)), conv.stride[0])
    return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias)


def sorted_scores(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:, :count]


def never(*_: object) -> bool:
    return False


def every_cell(gradient: Tensor) -> Tensor:
    return torch.ones(gradient[:, 0].numel(), dtype=torch.bool)


def switched_off(row: str, training: bool) -> dict[str, list[AbstractContextManager[object]]]:
    """The speed-ups that a workload uses. The first is a control, which shows the noise."""
    switches = {
        "Nothing": [nullcontext()],
        "Winograd": [patch.object(convolution, "_winograd_is_quicker", never)],
        "BLAS with AVX2 alone": [
            patch.object(module, "has_only_avx2", never) for module in (convolution, pointwise)
        ],
        "Folded batch norm": [patch.object(backbone.FrozenNorm, "forward", unfolded_norm)],
    }
    if training:
        dense = {"_rpn_losses": dense_rpn_losses, "_losses_of_lone_rpn": dense_lone_rpn}
        switches["The sparse route"] = [patch.multiple(Detector, **dense)]
    if row == "joint":
        switches["Sparse RoI pooling"] = [patch.object(roi_pooling, "eager_on_cpu", never)]
        switches["Ranking with no full sort"] = [patch.object(rpn, "best_first", sorted_scores)]
    if row == "joint" and training:
        switches["Skipping tiles"] = [patch.object(winograd, "_nonzero_cells", every_cell)]
    return switches


def one_pass(recipe_name: str, row: str, training: bool, out: Path) -> Callable[[], None]:
    settings = ["train.batch=1", "train.images_per_loss=1", "input.train_images=16"]
    request = Request(
        data=Path(sys.argv[1]), recipe=recipe_name, profile="full", overrides=settings, out=out
    )
    spec = Planner(request, [row]).row_spec(row, "repro", seed=0)
    model = build_model(spec.recipe, len(spec.classes), Device())
    tensors = model.state_dict()
    copy_into(tensors, first_weights({name: tensors[name].shape for name in tensors}, spec))
    source = Source(spec.train_split)
    [views] = Plan(source.split, spec.recipe, seed=0).groups(0)
    [batch] = Batches(spec.recipe, source, Device(), training=training)[views]

    def run() -> None:
        if training:
            model.zero_grad()
            sum(model(batch).values()).backward()
        else:
            with torch.no_grad():
                model.predict(batch)

    return run


def seconds(
    run: Callable[[], None], switches: Sequence[AbstractContextManager[object]] = ()
) -> float:
    with ExitStack() as stack:
        for switch in switches:
            stack.enter_context(switch)
        began = time.perf_counter()
        run()
        return time.perf_counter() - began


def slowdowns(recipe_name: str, row: str, training: bool, out: Path) -> dict[str, list[float]]:
    run = one_pass(recipe_name, row, training, out)
    run()
    ratios = defaultdict(list)
    before = seconds(run)
    for _ in range(REPEATS):
        for name, switches in switched_off(row, training).items():
            without = seconds(run, switches)
            after = seconds(run)
            ratios[name].append(2 * without / (before + after))
            before = after
    return ratios


keep_freed_memory()
with tempfile.TemporaryDirectory() as scratch:
    for title, workload in WORKLOADS.items():
        print(f"{title}, times as long without:")
        for name, ratios in slowdowns(*workload, Path(scratch)).items():
            print(f"  {name}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
