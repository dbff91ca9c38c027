"""The software and hardware behind a number."""

import os
import platform
import re
import shutil
from importlib import metadata, util
from pathlib import Path

lazy import cv2
lazy import torch

from repro.errors import InputError, counted


def choose_device(name: str, local_ranks: int = 1) -> str:
    kind, _, index = name.partition(":")
    if name not in ("auto", "cpu") and not (kind == "cuda" and (index or "0").isdigit()):
        raise InputError(f"--device is auto, cpu, cuda or cuda:N, not {name!r}.")
    gpus = 0 if name == "cpu" else _gpu_count()
    if kind == "cuda" and int(index or 0) >= gpus:
        raise InputError(f"There is no device {name}: PyTorch sees {gpus} GPUs.")
    if gpus and local_ranks > 1 and (index or local_ranks > gpus):
        raise InputError(
            f"{local_ranks} ranks need the first {local_ranks} GPUs, with no --device cuda:N, "
            f"and PyTorch sees {gpus}. "
            "CUDA_VISIBLE_DEVICES chooses among them."
        )
    if gpus:
        _refuse_unsupported_card(int(index or 0))
    if name == "auto":
        return "cuda" if gpus else "cpu"
    return name


def obstacle_to_compiling(device: str) -> str | None:
    """Why torch.compile would fail on this machine, if it would."""
    if device == "cpu":
        names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        return None if any(map(shutil.which, names)) else "there is no C++ compiler"
    if not util.find_spec("triton"):
        return "Triton is not installed"
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        return "there is no C compiler, which Triton needs"
    if torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton needs a GPU of compute capability 7.0 or more"
    return None


def _refuse_unsupported_card(index: int) -> None:
    """PyTorch only warns, and then fails at its first kernel."""
    built_for = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    card = torch.cuda.get_device_capability(index)
    # Machine code runs on later cards of its own generation, and PTX on all later cards.
    if built_for and not any(
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in built_for
    ):
        raise InputError(
            f"This build of PyTorch has no kernels for the {torch.cuda.get_device_name(index)}, of "
            f"compute capability {card[0]}.{card[1]}. Install one that has, or add --device cpu."
        )


def visible_gpus() -> list[str]:
    """Their names, as CUDA_VISIBLE_DEVICES takes them."""
    count = _gpu_count()
    if chosen := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return chosen.split(",")[:count]
    return [str(index) for index in range(count)]


def _gpu_count() -> int:
    """Importing PyTorch takes over a second, and a command needs it for nothing else."""
    if platform.system() == "Linux" and not any(
        any(Path("/dev").glob(node)) for node in ("nvidia*", "dxg", "kfd")
    ):
        return 0

    return torch.cuda.device_count()


def describe_environment(device: str, ranks: int = 1) -> dict[str, str]:
    if device == "cpu":
        processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
        hardware = f"{processor}, {counted(torch.get_num_threads(), 'thread')}"
    else:
        hardware = torch.cuda.get_device_name(device)
    return {
        "hardware": hardware if ranks == 1 else f"{ranks} x {hardware}",
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("torch", "torchvision", "numpy")},
        "opencv": cv2.__version__,
        "tf32": "on" if torch.backends.cudnn.allow_tf32 else "off",
    }
