"""Read other projects' weight files without running any code in them."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from repro.errors import InputError


class _Inert:
    """Stands in for every class and function that a checkpoint names and PyTorch does not vouch for."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_foreign(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a .safetensors or PyTorch file, and MMDetection's `meta` if it has one."""
    try:
        content: Any = load_file(path) if path.suffix == ".safetensors" else _unpickle_tensors(path)
        tensors = content.get("state_dict", content)
        meta = content.get("meta")
        return {
            name.removeprefix("module."): values
            for name, values in tensors.items()
            if isinstance(values, Tensor) and not name.endswith("num_batches_tracked")
        }, meta if isinstance(meta, dict) else {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # unpickling a damaged file can raise nearly anything
        raise InputError(f"{path} is damaged, or is not a .safetensors or PyTorch file of weights.") from error


def _unpickle_tensors(path: Path) -> Any:
    # Only the zip format of PyTorch 1.6 and later can be scanned for names.
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)
