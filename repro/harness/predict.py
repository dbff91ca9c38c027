"""A trained model's boxes on any images."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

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
from repro.files import write_text
from repro.harness.single import checked_cards
from repro.model.detector import Batch
from repro.report.pictures import save_picture
from repro.runs.environment import choose_device
from repro.runs.progress import messages

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}


class Predictor:
    """Call it with an image file, or with 8-bit RGB pixels [H, W, 3]."""

    def __init__(
        self,
        weights: str | Path,
        proposer: str | Path | None = None,
        *,
        device: str = "auto",
        precision: Literal["fp32", "bf16", "fp64"] = "fp32",
    ) -> None:
        self.card = checked_cards(Path(weights), Path(proposer) if proposer else None)[0]
        self.classes = self.card.classes if self.card.recipe.has_roi_head else ["object"]
        self.device = Device(choose_device(device), precision)
        self.model = build_model(self.card.recipe, len(self.classes), self.device)
        load_into(self.model.state_dict(), Path(weights))
        self.proposer = (
            Predictor(proposer, device=device, precision=precision) if proposer else None
        )

    def __call__(self, image: str | Path | Array) -> ImageDetections:
        pixels = image if isinstance(image, np.ndarray) else read_image(str(image))
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise InputError(
                f"Pixels must be uint8 of shape [H, W, 3], not {pixels.dtype} of shape {pixels.shape}."
            )
        recipe, original = self.card.recipe, (pixels.shape[0], pixels.shape[1])
        size = resized(original, recipe.input)
        images = np.zeros((1, *canvas([size], recipe.input), 3), dtype=np.uint8)
        place_image(pixels, size, False, images[0])
        batch, count = (
            Batch(torch.from_numpy(images), torch.tensor([size])),
            recipe.rpn.test_proposals,
        )
        if self.proposer:
            proposals = place_boxes(self.proposer(pixels).boxes[:count], original, size, flip=False)
            batch = batch._replace(proposals=padded(proposals, count)[None])
        batch = on_device(batch, self.device.name)
        return predict_batch(self.model, self.device, batch, iter([original]))[0]


def predict_folder(
    predictor: Predictor, images: Path, out: Path, least_drawn: float | None
) -> list[dict[str, Any]]:
    """Write `results.json` to `out`, and unless `least_drawn` is None, pictures of the boxes that score that much."""
    root = images if images.is_dir() else images.parent
    pictures = out.resolve() / "pictures"
    if root.resolve().is_relative_to(pictures):
        raise InputError(
            f"The images lie in {pictures}, where the pictures would go. Choose another --out."
        )
    files = sorted(_image_files(images, pictures)) if images.is_dir() else [images]
    if not files:
        raise InputError(f"{images} holds no image ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    faults = inspect_images(np.array(list(map(str, files)))).fault
    if problems := [
        f"\n  {file}: {fault}" for file, fault in zip(files, faults, strict=True) if fault
    ]:
        raise InputError(f"{len(problems)} images cannot be used:{listing(problems, 20)}")

    names, found = [file.relative_to(root).as_posix() for file in files], []
    for name in track(
        names, "Predicting", console=messages, transient=True, disable=not messages.is_terminal
    ):
        pixels = read_image(str(root / name))
        found.append(predictor(pixels))
        if least_drawn is not None:
            save_picture(
                pictures / f"{name}.jpg", pixels, found[-1], predictor.classes, least_drawn
            )

    detections = Detections.collect(found)
    # COCO names an image by its number, so such a name is the id. Any other image is known by its path.
    stems = [Path(name).stem for name in names]
    numbered = all(stem.isdecimal() for stem in stems) and len(
        {int(stem) for stem in stems}
    ) == len(stems)
    ids = [
        json.dumps(int(stem) if numbered else name) for stem, name in zip(stems, names, strict=True)
    ]
    results = detections.as_coco(ids, predictor.card.class_ids)
    for result, image, label in zip(results, detections.images, detections.labels, strict=True):
        result |= {"file_name": names[image], "category": predictor.classes[label]}
    write_text(out / "results.json", json.dumps(results))
    return results


def _image_files(folder: Path, earlier_output: Path) -> Iterator[Path]:
    for file in folder.rglob("*"):
        hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        is_image = file.suffix.lower() in IMAGE_SUFFIXES and file.is_file()
        if is_image and not hidden and not file.resolve().is_relative_to(earlier_output):
            yield file
