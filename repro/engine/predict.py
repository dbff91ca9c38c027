"""Our prediction: one image at a time, so that no answer depends on an image's neighbours."""

import torch

from repro.data.geometry import Size, box_scale
from repro.data.split import Found
from repro.engine.side import Setup
from repro.model.detector import Batch, Detector


def build_model(setup: Setup) -> Detector:
    model = Detector(setup.recipe, setup.class_count).to(setup.device, setup.dtype)
    return model.to(memory_format=torch.channels_last)


def find(model: Detector, setup: Setup, batch: Batch, original: Size, for_training: bool = False) -> Found:
    """The answer for a batch of one image, in the pixels of its file, which has size `original`."""
    with torch.no_grad(), setup.autocast():
        boxes, scores, labels = model.predict(batch, for_training)
    corners = boxes.float().cpu().numpy() / box_scale(original, batch.sizes[0])
    return Found(corners, scores.cpu().numpy(), labels.cpu().numpy())
