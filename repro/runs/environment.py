"""The software and hardware behind a number."""

import platform
from importlib import metadata

import cv2
import torch

from repro.errors import InputError


def choose_device(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index or "0").isdigit()):
        raise InputError(f"--device is auto, cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs.")
    return name


def describe_environment(device: str) -> dict[str, str]:
    threads = torch.get_num_threads()
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # new in recent PyTorch
    processor = f"{capabilities.get('cpu_name', platform.machine())}, {threads} threads"
    return {
        "hardware": processor if device == "cpu" else torch.cuda.get_device_name(device),
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("torch", "torchvision", "numpy")},
        "opencv": cv2.__version__,
        "tf32": "on" if torch.backends.cudnn.allow_tf32 else "off",
    }
