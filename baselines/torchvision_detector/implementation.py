"""torchvision's Faster R-CNN as an implementation, channels-last and with fused SGD."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from repro.backend import ranks
from repro.backend.checkpoint import State
from repro.backend.device import Device
from repro.backend.interface import Trace
from repro.backend.live_state import current_state
from repro.backend.source import Source
from repro.backend.spec import RunSpec
from repro.backend.step_log import Clock, StepLog
from repro.data.geometry import place_boxes
from repro.data.images import read_image
from repro.data.plan import Plan, View, prediction_view
from repro.data.split import ImageDetections, Split
from repro.errors import UnsupportedError

# Enough of our names for each tensor to get its ImageNet or initial values.
_NAMES = {
    r"backbone\.body\.": "backbone.",
    r"backbone\.fpn\.": "pyramid.",
    r"roi_heads\.box_head\.": "roi_head.",
    r"roi_heads\.box_predictor\.bbox_pred": "roi_head.offsets",
}


class Torchvision:
    def __init__(self, spec: RunSpec, clock: Clock) -> None:
        if ranks.count() > 1:
            raise UnsupportedError("torchvision's detector is timed on one device only.")
        self.spec = spec
        self.clock = clock
        self.device = Device(spec.device, spec.precision)
        recipe = spec.recipe
        self.model = FasterRCNN(
            resnet_fpn_backbone(
                backbone_name=f"resnet{recipe.backbone.depth}", weights=None, trainable_layers=3
            ),
            num_classes=len(spec.classes) + 1,
            min_size=recipe.input.short_side,
            max_size=recipe.input.long_side,
            rpn_pre_nms_top_n_train=recipe.rpn.train_candidates,
            rpn_pre_nms_top_n_test=recipe.rpn.test_candidates,
            rpn_post_nms_top_n_train=recipe.rpn.train_proposals,
            rpn_post_nms_top_n_test=recipe.rpn.test_proposals,
            box_batch_size_per_image=recipe.roi.samples,
        ).to(spec.device, memory_format=torch.channels_last)

    def tensors(self) -> dict[str, Tensor]:
        tensors = self.model.state_dict(keep_vars=True)
        for theirs, ours in _NAMES.items():
            tensors = {re.sub(theirs, ours, name): tensor for name, tensor in tensors.items()}
        return tensors

    def train(self, source: Source, start: State, step_log: StepLog) -> None:
        settings = self.spec.recipe.train
        tensors = self.tensors()
        trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
        optimiser = torch.optim.SGD(
            trained, settings.rate, settings.momentum, 0, settings.weight_decay, fused=True
        )
        plan = Plan(source.split, self.spec.recipe, self.spec.seed)
        groups = self._load(
            source.split, (group for step in range(settings.steps) for group in plan.groups(step))
        )
        self.clock.restart()
        for step in range(settings.steps):
            totals: dict[str, Any] = defaultdict(float)
            for _ in range(settings.groups):
                with self.device.autocast():
                    losses = self.model.train()(*next(groups))
                (torch.stack(list(losses.values())).sum() / settings.groups).backward()
                for name, loss in losses.items():
                    totals[name] += loss.detach() / settings.groups
            optimiser.param_groups[0]["lr"] = settings.rate_at(step)
            optimiser.step()
            optimiser.zero_grad()
            state = partial(current_state, optimiser, tensors, step + 1)
            step_log.step_done(
                step,
                {name: total.item() for name, total in totals.items()},
                settings.rate_at(step),
                state,
            )

    def predict(
        self, source: Source, images: Sequence[int], for_training: bool = False
    ) -> Iterator[ImageDetections]:
        views = ([prediction_view(source.split, image, self.spec.recipe.input)] for image in images)
        for pixels, _ in self._load(source.split, views):
            with torch.no_grad(), self.device.autocast():
                [found] = self.model.eval()(pixels)
            boxes, scores = (found[name].float().cpu().numpy() for name in ("boxes", "scores"))
            yield ImageDetections(boxes, scores, found["labels"].cpu().numpy() - 1)

    def watch(self, source: Source, trace: Trace, replay: Trace) -> None:
        raise UnsupportedError(
            "torchvision's detector computes another function, so it has no parity trace."
        )

    def environment(self) -> dict[str, str]:
        return {}

    def _load(self, split: Split, order: Iterable[list[View]]) -> Iterator[Any]:
        device = self.device.name
        loader = DataLoader(
            _Images(split), None, sampler=order, num_workers=self.device.loader_workers
        )
        for group in self.clock.loading(loader):
            targets = [
                {"boxes": boxes.to(device), "labels": labels.to(device)}
                for _, boxes, labels in group
            ]
            yield [pixels.to(device).permute(2, 0, 1) / 255 for pixels, *_ in group], targets


class _Images(Dataset[Any]):
    """At their own size: this model resizes for itself."""

    def __init__(self, split: Split) -> None:
        self.split = split

    def __getitem__(self, views: list[View]) -> Any:
        group = []
        for view in views:
            size = self.split.size_of(view.image)
            boxes, labels = self.split.objects(view.image)
            pixels = read_image(self.split.files[view.image], size)[:, :: -1 if view.flip else 1]
            group.append((pixels.copy(), place_boxes(boxes, size, size, view.flip), labels + 1))
        return group
