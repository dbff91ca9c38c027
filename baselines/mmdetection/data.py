"""Feeds MMDetection's own pipeline the cleaned split, with the planned order, flips and canvas."""

from baselines.mmdetection import operators  # noqa: F401  # isort: skip  (must come before mmdet)

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import torch
import torch.nn.functional as F
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import BaseDetDataset
from mmdet.datasets.transforms import RandomFlip
from mmdet.models import DetDataPreprocessor
from mmdet.registry import DATA_SAMPLERS, DATASETS, MODELS, TRANSFORMS

from baselines.mmdetection.config import iterations_per_step
from repro.backend import ranks
from repro.data.images import HEADER_BYTES, read_image, surely_eight_bit
from repro.data.plan import Plan, View
from repro.data.proposals import read_proposals
from repro.data.split import Split
from repro.settings.recipe import Recipe


@DATASETS.register_module()
class StoredSplit(BaseDetDataset):
    """Indexed by `View`."""

    def __init__(
        self, ann_file: str, stored_proposals: str | None, proposal_count: int, pipeline: list[Any]
    ) -> None:
        self.split = Split.load(Path(ann_file))
        self.stored_proposals, self.proposal_count = stored_proposals, proposal_count
        super().__init__(ann_file=ann_file, pipeline=pipeline, lazy_init=True)

    def full_init(self) -> None:
        """The split's arrays need no further index."""

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, view: View) -> Any:
        objects = zip(*(column.tolist() for column in self.split.objects(view.image)), strict=True)
        record: dict[str, Any] = {
            "img_id": view.image,
            "img_path": str(self.split.files[view.image]),
            "annotated_size": self.split.size_of(view.image),
            "instances": [
                {"bbox": box, "bbox_label": label, "ignore_flag": 0} for box, label in objects
            ],
            "flip": view.flip,
            "canvas": view.canvas,
        }
        if self.stored_proposals:
            boxes = read_proposals(
                Path(self.stored_proposals), self.split, view.image, self.proposal_count
            )
            record["proposals"] = {"bboxes": boxes}
        return self.pipeline(record)


@DATA_SAMPLERS.register_module()
class PlannedSampler:
    """This rank's groups. Where ranks do not divide a step's groups, some repeat one unweighted."""

    def __init__(self, dataset: StoredSplit, seed: int, recipe: str, first_step: int = 0) -> None:
        self.recipe = Recipe.model_validate_json(recipe)
        self.plan = Plan(dataset.split, self.recipe, seed)
        self.steps = range(first_step, self.recipe.train.steps)
        self.turns = ranks.own_share(
            iterations_per_step(self.recipe, ranks.count()) * ranks.count()
        )

    def __iter__(self) -> Iterator[View]:
        for groups in map(self.plan.groups, self.steps):
            yield from (view for turn in self.turns for view in groups[turn % len(groups)])

    def __len__(self) -> int:
        return len(self.steps) * len(self.turns) * self.recipe.train.images_per_loss


@TRANSFORMS.register_module()
class LoadAnnotatedImage(LoadImageFromFile):
    """The stock loader, but for an image of more than 8 bits, or that its labeller saw unturned
    or at another size."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        file, size = results["img_path"], results["annotated_size"]
        with Path(file).open("rb", buffering=0) as image:
            header = image.read(HEADER_BYTES)
        if surely_eight_bit(header):
            results = super().transform(results)
            if results["img_shape"] == size:
                return results
        pixels = cv2.cvtColor(read_image(file, size), cv2.COLOR_RGB2BGR)
        return results | {"img": pixels, "img_shape": size, "ori_shape": size}


@TRANSFORMS.register_module()
class PlannedFlip(RandomFlip):
    def __init__(self) -> None:
        super().__init__(prob=0.5)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if results["flip"]:
            results["flip_direction"] = "horizontal"
            self._flip(results)
        return results


@MODELS.register_module()
class CanvasPreprocessor(DetDataPreprocessor):
    """Pads on to the canvas. Anchors are still sampled within each image's own `pad_shape`."""

    dtype = torch.float32
    memory_format = torch.contiguous_format

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        data = super().forward(data, training)
        images, (height, width) = data["inputs"], data["data_samples"][0].canvas
        if images.shape[2:] != (height, width):
            images = F.pad(images, (0, width - images.shape[3], 0, height - images.shape[2]))
        return {
            **data,
            "inputs": images.to(self.dtype).contiguous(memory_format=self.memory_format),
        }
