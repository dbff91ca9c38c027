"""Makes a built MMDetection model faster without changing its function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from repro.engine.side import Setup


def tune(model: Any, setup: Setup) -> None:
    model.to(setup.dtype)
    model.data_preprocessor.dtype = setup.dtype
    if setup.tuned:
        model.to(memory_format=torch.channels_last)
        model.data_preprocessor.memory_format = torch.channels_last
    if setup.precision == "bf16":
        _mix_precision(model, setup)


def _mix_precision(model: Any, setup: Setup) -> None:
    """Autocast the layers alone. Around the whole step it would reach the box operators, which fail on it."""

    def wrap(function: Callable[..., Any], widen: bool) -> Callable[..., Any]:
        def mixed(*arguments: Any) -> Any:
            with setup.autocast():
                result = function(*arguments)
            return _as_float32(result) if widen else result

        return mixed

    model.extract_feat = wrap(model.extract_feat, widen=False)
    heads: list[nn.Module] = []
    if setup.recipe.has_rpn:
        heads.append(model.rpn_head if setup.recipe.has_roi_head else model.bbox_head)
    if setup.recipe.has_roi_head:
        roi_head = model.roi_head
        heads += [roi_head.bbox_head, *([roi_head.shared_head] if roi_head.with_shared_head else [])]
        roi_head.bbox_roi_extractor.register_forward_pre_hook(lambda _, arguments: _as_float32(arguments))
    for head in heads:
        head.forward = wrap(head.forward, widen=True)


def _as_float32(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) else type(value)(map(_as_float32, value))
