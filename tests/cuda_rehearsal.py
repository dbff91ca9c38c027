"""Trains each row for one pass on fake CUDA tensors, which have shapes and devices but no values.

It prints each row's peak GiB an image. test_cuda_rehearsal.py gives it a process of its own, since
it changes PyTorch for good. NMS needs values, and is left out.
"""

import json
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import torch
from helpers import write_split
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from repro.backend.device import Device
from repro.backend.source import Source
from repro.data.plan import Plan
from repro.data.proposals import scattered_boxes, write_proposals
from repro.engine.feed import _each_tensor, on_device
from repro.engine.loader import Batches
from repro.engine.predict import build_model
from repro.model.rpn import RPN, Proposals
from repro.settings.catalog import Catalog


class PeakMemory(TorchDispatchMode):
    """Of the tensors that are made within it. cuDNN's workspace is not among them."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = {storage._cdata for storage in storages(args)}
        for storage in storages(result):
            if storage._cdata not in given and storage._cdata not in self.live:
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def storages(values):
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf)]


def convert_tensors(model, convert, recurse=True):
    """What `Module.to` does. PyTorch's own cannot swap fake parameters."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            converted = convert(weight.detach())
            setattr(module, name, torch.nn.Parameter(converted, weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, convert(buffer))
    return model


def without_nms(rpn, candidates, for_training=False):
    scores = candidates.logits.new_zeros(len(candidates.logits), rpn.settings.train_proposals)
    return Proposals(scores.new_zeros(*scores.shape, 4), scores, scores.long())


def pretend_there_is_a_gpu():
    torch._C._ensureCUDADeviceGuardSet()
    torch.cuda._lazy_init = lambda: None
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(total_memory=80 << 30, major=9)
    torch.cuda.is_bf16_supported = lambda *_, **__: True
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.autograd.set_multithreading_enabled(False)
    torch.nn.Module._apply = convert_tensors
    RPN.suppress = without_nms


def rehearse(recipe, precision, folder):
    split = write_split(folder, [(60, 100, [(5, 5, 30, 20)])] * 2)
    proposals = None
    if recipe.task == "fast":
        proposals, count = folder / "proposals.npy", recipe.rpn.train_proposals
        boxes = (scattered_boxes(split, image, count) for image in range(2))
        write_proposals(proposals, split, boxes, count)
    device = Device("cuda", precision)
    batches = Batches(
        recipe, Source(split.stored_in(folder, "train"), proposals), device, training=True
    )
    [batch] = batches[Plan(split, recipe, 0).groups(0)[0]]
    with FakeTensorMode() as mode:
        model = build_model(recipe, 80, device)
        batch = on_device(_each_tensor(batch, mode.from_tensor), "cuda")
        with PeakMemory() as memory:
            with device.autocast():
                losses = torch.stack(list(model(batch).values()))
            losses.sum().backward()
    assert (losses.device.type, losses.dtype) == ("cuda", torch.float32)
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    return memory.peak / len(batch.images) / 2**30


if __name__ == "__main__":
    profile, precision, *rows = sys.argv[1:]
    pretend_there_is_a_gpu()
    catalog = Catalog.load("paper", profile)
    rows = rows or [name for name, row in catalog.rows.items() if not row.same_as]
    rows = [row for row in rows if catalog.recipe(row).backbone.depth != 101]  # only more blocks
    print(json.dumps({row: rehearse(catalog.recipe(row), precision, Path()) for row in rows}))
