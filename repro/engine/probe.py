"""Records the stages of our first training step, and every step's samples for a baseline to replay.

Keys are "stage/image". Labels are -1 for unused, 0 for negative and 1 + the object for positive.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repro.backend.interface import Trace
from repro.data.plan import Plan
from repro.engine.loader import Batches
from repro.model.anchors import AnchorGrid
from repro.model.boxes import encode, present
from repro.model.detector import Batch, Detector
from repro.model.roi_head import Objects, RoiHead, RoiSamples
from repro.model.rpn import AnchorSamples


class Probe:
    def __init__(self, model: Detector, batches: Batches, seed: int, trace: Trace) -> None:
        self.model = model
        self.recipe = model.recipe
        self.batches = batches
        self.trace = trace
        plan = Plan(batches.source.split, self.recipe, seed)
        groups = [group for step in range(self.recipe.train.steps) for group in plan.groups(step)]
        self.views = [view for group in groups for view in group]
        self.in_pass = range(0)  # the images being run, numbered from the start of training
        self.roi_orders: list[Tensor] = []
        model.register_forward_pre_hook(self._before_pass)
        if model.roi_head is not None:
            self._watch_rois(model.roi_head)

    def _record(self, stage: str, image: int, values: Any) -> None:
        if image < self.recipe.train.batch or stage.startswith("replay"):
            self.trace[f"{stage}/{image}"] = torch.as_tensor(values).detach().clone()

    @torch.no_grad()
    def _before_pass(self, _: nn.Module, arguments: tuple[Batch]) -> None:
        [batch] = arguments
        self.in_pass = range(self.in_pass.stop, self.in_pass.stop + len(batch.sizes))
        self.roi_orders = []
        if self.in_pass.start < self.recipe.train.batch:
            self._record_maps(batch)
        if batch.anchor_samples is not None:
            for slot, image in enumerate(self.in_pass):
                self._record_anchors(batch.anchor_samples, slot, image)

    def _record_maps(self, batch: Batch) -> None:
        maps = {"image": self.model.normalise(batch)}
        features = self.model.backbone(maps["image"])
        maps |= {f"C{level}": values for level, values in features.items()}
        if self.model.pyramid is not None:
            maps |= {f"P{level}": values for level, values in self.model.pyramid(features).items()}
        for stage, of_batch in maps.items():
            for image, of_image in zip(self.in_pass, of_batch, strict=True):
                self._record(stage, image, of_image)

    def _record_anchors(self, samples: AnchorSamples, slot: int, image: int) -> None:
        view = self.views[image]
        drawn = self.batches.sample_anchors(view)
        labels = -drawn.matches.not_negative.astype(np.int64)
        labels[drawn.matches.positives] = drawn.matches.objects + 1
        self._record("anchors", image, AnchorGrid(self.recipe, view.canvas).all_boxes())
        self._record("labels", image, labels)
        self._record("replay anchors", image, drawn.numbers)

        # The batch holds them in the order drawn; the trace lists them by anchor number.
        cells = torch.cat(list(samples.cells.values()))[samples.places // drawn.grid.per_cell]
        mine = (cells[:, 0] == slot) & samples.positive
        targets = encode(samples.anchors[mine], samples.objects[mine])
        self._record("targets", image, targets[np.argsort(drawn.numbers[drawn.positive])])

    def _watch_rois(self, head: RoiHead) -> None:
        sample = head.sample

        def recorded(proposals: Tensor, objects: Objects) -> RoiSamples:
            rois = sample(proposals, objects)
            slots = objects.boxes.shape[1]
            levels = head.pooling.levels(
                rois.boxes, torch.tensor([self.views[i].size for i in self.in_pass]).to(proposals)
            )
            for slot, image in enumerate(self.in_pass):
                used, labels, numbers = rois.used[slot], rois.labels[slot], rois.candidates[slot]
                # The trace numbers candidates without the padding between objects and proposals.
                numbers = numbers - (numbers >= slots) * (~present(objects.boxes[slot])).sum()
                # Foreground, then background, each by candidate number.
                order = (numbers + (labels == head.class_count) * objects.draw_order.shape[1])[
                    used
                ].argsort()
                self.roi_orders.append(order)
                self._record("replay rois", image, numbers[used])
                for stage in ("replay proposals", "training proposals"):
                    self._record(stage, image, proposals[slot, present(proposals[slot])])
                for stage, values in {
                    "labels": rois.labels,
                    "targets": rois.targets,
                    "levels": levels,
                }.items():
                    self._record(f"RoI {stage}", image, values[slot, order])
            return rois

        def pooled(_: nn.Module, __: Any, output: Tensor) -> None:
            for image, order, part in zip(
                self.in_pass, self.roi_orders, output.chunk(len(self.in_pass)), strict=True
            ):
                self._record("pooled features", image, part[order])

        head.sample = recorded  # type: ignore[method-assign]
        head.pooling.register_forward_hook(pooled)
