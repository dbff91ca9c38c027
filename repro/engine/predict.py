"""Our prediction. A pass holds images of one canvas, so no answer depends on its neighbours."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

import torch

from repro.backend.device import Device, cudnn_rules
from repro.backend.step_log import Clock
from repro.data.geometry import Size, box_scale
from repro.data.plan import prediction_view
from repro.data.split import ImageDetections
from repro.engine.feed import feed
from repro.engine.loader import Batches
from repro.model.detector import Batch, Detector
from repro.settings.recipe import Recipe
from repro.user_code.parts import seeded

_PASSES_SORTED_TOGETHER = 4  # for each canvas to fill some passes


def build_model(recipe: Recipe, class_count: int, device: Device) -> Detector:
    with seeded(0, "model"):  # for whatever a user's module draws and does not store
        model = Detector(recipe, class_count).to(device.name, device.dtype)
    return model.to(memory_format=torch.channels_last)


def predict_batch(
    model: Detector,
    device: Device,
    batch: Batch,
    file_sizes: Iterable[Size],
    for_training: bool = False,
) -> list[ImageDetections]:
    """The answer for each image of a batch, in the pixels of its file."""
    if model.training:
        model.eval()
    with torch.no_grad(), device.autocast(), cudnn_rules():
        outputs = model.predict(batch, for_training)
    answers = []
    sizes = zip(file_sizes, batch.sizes.tolist(), strict=True)
    for (boxes, scores, labels), (file_size, size) in zip(outputs, sizes, strict=True):
        in_file = boxes.float().cpu().numpy() / box_scale(file_size, size)
        answers.append(ImageDetections(in_file, scores.cpu().numpy(), labels.cpu().numpy()))
    return answers


def predict(
    model: Detector,
    batches: Batches,
    images: Sequence[int],
    clock: Clock,
    for_training: bool,
    one_at_a_time: bool,
) -> Iterator[ImageDetections]:
    """Answers for `images`, which rise. They are taken a chunk at a time, sorted by canvas."""
    split, device, settings = batches.source.split, batches.device, model.recipe.input
    per_pass = batches.pass_size.images((settings.short_side, settings.long_side))
    chunk_size = 1 if per_pass == 1 or one_at_a_time else _PASSES_SORTED_TOGETHER * per_pass
    views = [prediction_view(split, image, settings) for image in images]
    chunks = [
        sorted(chunk, key=lambda view: view.canvas)
        for chunk in batched(views, chunk_size, strict=False)
    ]
    for chunk, passes in zip(chunks, feed(batches, chunks, clock), strict=True):
        answers: list[ImageDetections] = []
        for batch in passes:
            in_pass = chunk[len(answers) : len(answers) + len(batch.sizes)]
            file_sizes = [split.size_of(view.image) for view in in_pass]
            answers += _predict_in_halves_if_need_be(model, device, batch, file_sizes, for_training)
        by_image = dict(zip((view.image for view in chunk), answers, strict=True))
        yield from (by_image[image] for image in sorted(by_image))


def _predict_in_halves_if_need_be(
    model: Detector, device: Device, batch: Batch, file_sizes: list[Size], for_training: bool
) -> list[ImageDetections]:
    try:
        return predict_batch(model, device, batch, file_sizes, for_training)
    except torch.OutOfMemoryError:
        if len(file_sizes) == 1:
            raise
    # Only now, outside `except`, are the failed pass's tensors free.
    middle = len(file_sizes) // 2
    answers = []
    for half in (slice(middle), slice(middle, None)):
        proposals = None if batch.proposals is None else batch.proposals[half]
        part = Batch(batch.images[half], batch.sizes[half], proposals)
        answers += _predict_in_halves_if_need_be(
            model, device, part, file_sizes[half], for_training
        )
    return answers
