"""Records the stages of MMDetection's first training step, and makes it draw our samples.

The keys and their layout are those of `repro.engine.probe`.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from repro.backend.interface import Trace
from repro.settings.recipe import Recipe


class Probe:
    def __init__(self, model: Any, recipe: Recipe, trace: Trace, replay: Trace) -> None:
        self.recipe, self.trace, self.replay = recipe, trace, replay
        self.seen: Counter[str] = Counter()  # images so far, by stage
        self.roi_counts: list[int] = []
        _after(
            model.data_preprocessor,
            "forward",
            lambda data, *_: self._record_each("image", data["inputs"]),
        )
        for level in range(2, recipe.backbone_top + 1):
            self._watch_output(getattr(model.backbone, f"layer{level - 1}"), f"C{level}")
        if recipe.pyramid.enabled:
            _after(model.neck, "forward", self._record_pyramid)
        if recipe.has_rpn:
            self._watch_rpn(model.rpn_head if recipe.has_roi_head else model.bbox_head)
        if recipe.has_roi_head:
            self._watch_rois(model.roi_head)

    def _record(self, stage: str, values: Tensor) -> None:
        if self.seen[stage] < self.recipe.train.batch:
            self.trace[f"{stage}/{self.seen[stage]}"] = values.detach().clone()
        self.seen[stage] += 1

    def _record_each(self, stage: str, per_image: Any) -> None:
        for values in per_image:
            self._record(stage, values)

    def _watch_output(self, module: Any, stage: str) -> None:
        _after(module, "forward", lambda output, *_: self._record_each(stage, output))

    def _record_pyramid(self, maps: tuple[Tensor, ...], *_: Any) -> None:
        for level, values in zip(self.recipe.levels, maps, strict=True):
            self._record_each(f"P{level}", values)

    def _watch_rpn(self, head: Any) -> None:
        def record_targets(result: Any, anchors: Tensor, *_: Any) -> None:
            self._record("anchors", anchors)
            self._record("targets", result[2][result[3][:, 0] > 0])

        _after(head, "_get_targets_single", record_targets)
        _after(head.assigner, "assign", lambda result, *_: self._record("labels", result.gt_inds))
        self._replay_samples(head.sampler, "replay anchors", counted_by="anchors")

    def _watch_rois(self, head: Any) -> None:
        loss, extractor = head.loss, head.bbox_roi_extractor

        def with_replayed_proposals(features: Any, proposals: list[Any], *rest: Any) -> Any:
            for slot, of_image in enumerate(proposals):
                image = self.seen["training proposals"]
                self._record("training proposals", of_image.bboxes)
                # One swap between nearly equal scores would otherwise shift every later sample.
                if (key := f"replay proposals/{image}") in self.replay:
                    proposals[slot] = InstanceData(
                        bboxes=self.replay[key].to(of_image.bboxes.device)
                    )
            self.roi_counts = []
            return loss(features, proposals, *rest)

        def record_targets(result: Any, *_: Any) -> None:
            self._record("RoI labels", result[0])
            self._record("RoI targets", result[2])

        def record_pooled(pooled: Tensor, features: Any, rois: Tensor) -> None:
            levels = extractor.map_roi_levels(rois, len(features)) + self.recipe.roi.levels[0]
            self._record_each("RoI levels", levels.split(self.roi_counts))
            self._record_each("pooled features", pooled.split(self.roi_counts))

        def count_rois(result: Any, *_: Any) -> None:
            self.roi_counts.append(len(result.priors))
            self.seen["sampled rois"] += 1

        head.loss = with_replayed_proposals
        self._replay_samples(head.bbox_sampler, "replay rois", counted_by="sampled rois")
        _after(head.bbox_sampler, "sample", count_rois)
        _after(head.bbox_head, "_get_targets_single", record_targets)
        _after(extractor, "forward", record_pooled)

    def _replay_samples(self, sampler: Any, stage: str, counted_by: str) -> None:
        """Only the random choice is replaced, so wrong candidates or quotas still show."""

        def choose(candidates: Tensor, count: int) -> Tensor:
            wanted = self.replay[f"{stage}/{self.seen[counted_by]}"].to(candidates.device)
            return candidates[
                torch.isin(candidates, wanted, invert=True).byte().argsort(stable=True)[:count]
            ]

        if self.replay:
            sampler.random_choice = choose


def _after(owner: Any, method: str, callback: Callable[..., None]) -> None:
    """Call `callback(result, *arguments)` whenever `owner.method` returns."""
    original = getattr(owner, method)

    def watched(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        callback(result, *arguments)
        return result

    setattr(owner, method, watched)
