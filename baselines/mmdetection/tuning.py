"""Makes a built MMDetection model faster without changing its function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmengine.model.efficient_conv_bn_eval import (
    efficient_conv_bn_eval_forward,
    turn_on_efficient_conv_bn_eval,
)
from torch import nn

from repro.backend.device import Device
from repro.backend.spec import RunSpec
from repro.settings.recipe import Recipe


def tune(model: Any, spec: RunSpec) -> None:
    device = Device(spec.device, spec.precision)
    model.to(device.dtype)
    model.data_preprocessor.dtype = device.dtype
    if spec.variant != "stock":
        if device.is_cuda or _suits_channels_last_on_a_cpu(spec):
            model.to(memory_format=torch.channels_last)
            model.data_preprocessor.memory_format = torch.channels_last
        if type(model.backbone).__name__ == "ResNet" and model.backbone.norm_eval:
            _fold_batch_norm(model.backbone)
        if spec.compiled:
            _compile_layers(model, spec.recipe, device)
    if spec.precision == "bf16":
        _mix_precision(model, spec.recipe, device)


def _suits_channels_last_on_a_cpu(spec: RunSpec) -> bool:
    """With AVX2, oneDNN's channels-last gradient of a 3x3 kernel takes over twice as long, and its
    backward pass of a strided 1x1 convolution of fewer than 8 channels is faulty."""
    trains_with_avx2 = spec.action == "train" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return not trains_with_avx2 and spec.recipe.backbone.width >= 8


def _fold_batch_norm(backbone: Any) -> None:
    """MMEngine's `efficient_conv_bn_eval`, by stage, so that each output can still be watched."""
    turn_on_efficient_conv_bn_eval(backbone, backbone.res_layers)
    backbone.conv1.forward = partial(efficient_conv_bn_eval_forward, backbone.norm1, backbone.conv1)
    backbone.norm1.forward = lambda folded: folded


def _compile_layers(model: Any, recipe: Recipe, device: Device) -> None:
    """The parts with fixed shapes. Matching, sampling and proposals would break every graph."""
    model.extract_feat = device.compile(model.extract_feat)
    if recipe.has_rpn:
        head = model.rpn_head if recipe.has_roi_head else model.bbox_head
        head.forward = device.compile(head.forward)


def _mix_precision(model: Any, recipe: Recipe, device: Device) -> None:
    """Autocast the layers alone. The box operators would fail under it."""

    def wrap(function: Callable[..., Any], widen: bool) -> Callable[..., Any]:
        def mixed(*arguments: Any) -> Any:
            with device.autocast():
                result = function(*arguments)
            return _as_float32(result) if widen else result

        return mixed

    model.extract_feat = wrap(model.extract_feat, widen=False)
    heads: list[nn.Module] = []
    if recipe.has_rpn:
        heads.append(model.rpn_head if recipe.has_roi_head else model.bbox_head)
    if recipe.has_roi_head:
        roi_head = model.roi_head
        heads += [
            roi_head.bbox_head,
            *([roi_head.shared_head] if roi_head.with_shared_head else []),
        ]
        roi_head.bbox_roi_extractor.register_forward_pre_hook(
            lambda _, arguments: _as_float32(arguments)
        )
    for head in heads:
        head.forward = wrap(head.forward, widen=True)


def _as_float32(value: Any) -> Any:
    return (
        value.float() if isinstance(value, torch.Tensor) else type(value)(map(_as_float32, value))
    )
