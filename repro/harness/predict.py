"""A trained model's boxes on any images."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch
from rich.progress import track

from repro.backend.device import Device
from repro.backend.live_state import load_into
from repro.data.geometry import canvas, place_boxes, resized
from repro.data.images import place_image, read_image
from repro.data.inspection import inspect_images
from repro.data.split import Array, Detections, ImageDetections
from repro.engine.anchor_samples import padded
from repro.engine.feed import on_device
from repro.engine.predict import build_model, predict_batch
from repro.errors import InputError, listing
from repro.harness.given_images import GivenImage, as_pixels
from repro.harness.model_cards import checked_cards
from repro.harness.predict_files import PredictFiles
from repro.model.detector import Batch
from repro.report.pictures import save_picture
from repro.runs.environment import choose_device
from repro.runs.progress import messages


class Predictor:
    """Call it with a path, a PIL image, an RGB array or tensor, or a list of those."""

    def __init__(
        self,
        weights: str | Path,
        proposer: str | Path | None = None,
        *,
        device: str = "auto",
        precision: Literal["fp32", "bf16", "fp64"] = "fp32",
        trust_code: bool = False,
    ) -> None:
        self.card, _ = checked_cards(
            Path(weights), Path(proposer) if proposer else None, trust_code
        )
        self.classes = self.card.classes if self.card.recipe.has_roi_head else ["object"]
        self.device = Device(choose_device(device), precision)
        self.model = build_model(self.card.recipe, len(self.classes), self.device)
        load_into(self.model.state_dict(), Path(weights))
        self.proposer = (
            Predictor(proposer, device=device, precision=precision, trust_code=trust_code)
            if proposer
            else None
        )

    @overload
    def __call__(self, image: GivenImage) -> ImageDetections: ...

    @overload
    def __call__(
        self, image: list[GivenImage] | tuple[GivenImage, ...]
    ) -> list[ImageDetections]: ...

    def __call__(self, image: Any) -> ImageDetections | list[ImageDetections]:
        if isinstance(image, list | tuple):
            return [self._predict(as_pixels(item)) for item in image]
        return self._predict(as_pixels(image))

    def _predict(self, pixels: Array) -> ImageDetections:
        recipe = self.card.recipe
        file_size = (pixels.shape[0], pixels.shape[1])
        size = resized(file_size, recipe.input)
        images = np.zeros((1, *canvas([size], recipe.input), 3), dtype=np.uint8)
        place_image(pixels, size, flip=False, canvas=images[0])
        batch = Batch(torch.from_numpy(images), torch.tensor([size]))
        if self.proposer:
            count = recipe.rpn.test_proposals
            proposals = self.proposer._predict(pixels).boxes[:count]
            proposals = place_boxes(proposals, file_size, size, flip=False)
            batch = batch._replace(proposals=padded(proposals, count)[None])
        batch = on_device(batch, self.device.name)
        [detections] = predict_batch(self.model, self.device, batch, [file_size])
        if not recipe.has_roi_head:  # the model gives the levels, and the only class is "object"
            return detections._replace(labels=np.zeros_like(detections.labels))
        return detections


def predict_folder(
    predictor: Predictor, images: Path, out: Path, least_drawn: float | None
) -> list[dict[str, Any]]:
    """Write `results.json` to `out`, and pictures of the boxes that score `least_drawn` or more.

    If that is None, no picture is drawn.
    """
    files = PredictFiles(images, out)
    if least_drawn is not None:
        files.refuse_replacing_others_pictures()
    _refuse_unusable([str(files.root / name) for name in files.names])

    found = []
    hidden = not messages.is_terminal
    for name in track(files.names, "Predicting", console=messages, transient=True, disable=hidden):
        pixels = read_image(str(files.root / name))
        in_image = predictor(pixels)
        found.append(in_image)
        if least_drawn is not None:
            save_picture(files.picture_of(name), pixels, in_image, predictor.classes, least_drawn)

    detections = Detections.collect(found)
    results = detections.as_coco(_image_ids(files.names), predictor.card.class_ids)
    for result, image, label in zip(results, detections.images, detections.labels, strict=True):
        result["file_name"] = files.names[image]
        result["category"] = predictor.classes[label]
    files.write_results(results)
    return results


def _refuse_unusable(images: list[str]) -> None:
    faults = zip(images, inspect_images(np.array(images)).fault, strict=True)
    if problems := [f"\n  {image}: {fault}" for image, fault in faults if fault]:
        raise InputError(f"{len(problems)} images cannot be used:{listing(problems, 20)}")


def _image_ids(names: Sequence[str]) -> list[str]:
    """As JSON text. COCO names an image by its id. Other images are known by their paths."""
    stems = [Path(name).stem for name in names]
    numbers = [int(stem) for stem in stems if stem.isdecimal()]
    ids = numbers if len(set(numbers)) == len(names) else names
    return [json.dumps(id_) for id_ in ids]
