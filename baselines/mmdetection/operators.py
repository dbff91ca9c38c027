"""Lets MMDetection run without mmcv's compiled operators. Import this before `mmdet`.

These models call two of them, NMS and RoIAlign, and torchvision has both. Compiled ones are used when present.
"""

import sys
from collections.abc import Callable
from importlib import machinery, util
from types import ModuleType
from typing import NoReturn

import torchvision
from torch import Tensor

COMPILED = util.find_spec("mmcv._ext") is not None


class _Operators(ModuleType):
    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        if offset:
            raise NotImplementedError("NMS with inclusive widths needs compiled mmcv.")
        return torchvision.ops.nms(boxes, scores, iou_threshold)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        """mmcv checks on import that every operator exists."""
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_: object, **__: object) -> NoReturn:
            raise NotImplementedError(f"The operator {name} needs compiled mmcv.")

        return missing


if not COMPILED:
    sys.modules["mmcv._ext"] = _Operators("mmcv._ext")
    sys.modules["mmcv._ext"].__spec__ = machinery.ModuleSpec("mmcv._ext", None)
