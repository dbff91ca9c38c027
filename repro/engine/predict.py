"""Our prediction. Only images of one canvas share a pass, so that no answer depends on an image's neighbours."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch

from repro.backend.interface import Setup, Source
from repro.data.geometry import Size, box_scale
from repro.data.plan import prediction_view
from repro.data.split import ImageDetections
from repro.engine.feed import feed
from repro.engine.loader import Batches
from repro.model.detector import Batch, Detector

_PASSES_SORTED_TOGETHER = 4  # for each canvas to fill some passes


def build_model(setup: Setup) -> Detector:
    model = Detector(setup.recipe, setup.class_count).to(setup.device, setup.dtype)
    return model.to(memory_format=torch.channels_last)


def find(
    model: Detector, setup: Setup, batch: Batch, originals: Iterator[Size], for_training: bool
) -> list[ImageDetections]:
    """The answer for each image of a batch, in the pixels of its file. `originals` yields the files' sizes."""
    with torch.no_grad(), setup.autocast():
        answers = model.predict(batch, for_training)
    return [
        ImageDetections(
            boxes.float().cpu().numpy() / box_scale(next(originals), size),
            scores.cpu().numpy(),
            labels.cpu().numpy(),
        )
        for (boxes, scores, labels), size in zip(answers, batch.sizes.tolist(), strict=True)
    ]


def predict(
    model: Detector, setup: Setup, source: Source, images: Sequence[int], for_training: bool
) -> Iterator[ImageDetections]:
    split, settings = source.split, setup.recipe.input
    per_pass = setup.pixels_per_pass // (settings.short_side * settings.long_side)
    length = 1 if per_pass <= 1 or setup.one_at_a_time else _PASSES_SORTED_TOGETHER * per_pass
    views = [prediction_view(split, image, settings) for image in images]
    runs = [
        sorted(views[i : i + length], key=lambda view: view.canvas)
        for i in range(0, len(views), length)
    ]
    for run, passes in zip(
        runs, feed(Batches(setup, source, training=False), runs, setup), strict=True
    ):
        originals = (split.size_of(view.image) for view in run)
        answers = chain.from_iterable(
            find(model, setup, batch, originals, for_training) for batch in passes
        )
        found = dict(zip((view.image for view in run), answers, strict=True))
        yield from (found[image] for image in sorted(found))
