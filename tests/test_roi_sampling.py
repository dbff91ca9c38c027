"""RoI sampling against a plain loop over the whole table of candidates by objects."""

import numpy as np
import pytest
import torch
from helpers import recipe_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import box_iou

from repro.model import roi_head
from repro.model.boxes import encode, present
from repro.model.roi_head import Objects, RoiHead

CLASSES = 5


def random_scene(rng, object_count, proposal_count):
    """Two images. Whole pixels on a small canvas give ties, copies and empty boxes."""

    def boxes(count):
        corners = rng.integers(0, 4, (2, count, 2))
        sides = rng.integers(0, 5, (2, count, 2))
        found = torch.from_numpy(np.concatenate([corners, corners + sides], axis=2)).float()
        return found * present(found)[..., None]

    labels = rng.integers(0, CLASSES, (2, object_count))
    draw_order = np.stack([rng.permutation(object_count + proposal_count) for _ in range(2)])
    objects = Objects(boxes(object_count), torch.from_numpy(labels), torch.from_numpy(draw_order))
    return boxes(proposal_count), objects


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(1, 40), st.sampled_from([3, 512]))
def test_samples_are_those_of_the_whole_table(seed, object_count, proposal_count, at_once):
    proposals, objects = random_scene(np.random.default_rng(seed), object_count, proposal_count)
    head = RoiHead(recipe_of("joint", "roi.samples=16", "roi.positive_fraction=0.5"), CLASSES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roi_head, "_OBJECTS_AT_ONCE", at_once)
        samples = head.sample(proposals, objects)

    for image in range(2):
        candidates = torch.cat([objects.boxes[image], proposals[image]])
        iou, match = box_iou(candidates, objects.boxes[image]).max(dim=1)
        order = objects.draw_order[image].argsort().tolist()
        order = [number for number in order if present(candidates[number])]
        foreground = [number for number in order if iou[number] >= 0.5][:8]
        background = [number for number in order if iou[number] < 0.5][: 16 - len(foreground)]
        labels = objects.labels[image, match[foreground]].tolist() + [CLASSES] * len(background)
        offsets = encode(candidates[foreground], objects.boxes[image, match[foreground]])

        used = samples.used[image]
        assert samples.candidates[image, used].tolist() == foreground + background
        assert samples.labels[image, used].tolist() == labels
        assert torch.equal(samples.targets[image, : len(foreground)], offsets / head.offset_scales)


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.numel())
        return result


def test_no_table_grows_with_the_number_of_objects():
    head = RoiHead(recipe_of("joint"), CLASSES)
    largest = []
    for object_count in (1000, 8000):
        proposals, objects = random_scene(np.random.default_rng(0), object_count, 100)
        with LargestTensor() as tensor:
            head.sample(proposals, objects)
        largest.append(tensor.values)
    assert largest[0] == largest[1]
