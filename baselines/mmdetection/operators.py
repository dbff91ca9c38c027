"""Lets MMDetection run without mmcv's compiled operators. Import this before `mmdet`.

These models call two of them, NMS and RoIAlign, and torchvision has both. Compiled ones serve if
the installed mmcv has them, or after `load_compiled`.
"""

import pkgutil
import sys
from collections.abc import Callable
from importlib import machinery, util
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import torchvision
from torch import Tensor

# mmcv and mmengine look for the operators with this function, which Python 3.14 removed.
pkgutil.find_loader = util.find_spec  # type: ignore[attr-defined]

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


def load_compiled(library: Path) -> None:
    """mmcv looks an operator up at each call, so the stand-ins can be replaced at any time."""
    spec = util.spec_from_file_location("mmcv_compiled._ext", library)
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := util.module_from_spec(spec))
    compiled = vars(module)
    vars(sys.modules["mmcv._ext"]).update(
        {name: compiled[name] for name in compiled if not name.startswith("__")}
    )
