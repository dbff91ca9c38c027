"""Read other projects' weight files without running any code in them."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from repro.errors import InputError


class _Inert:
    """Stands in for every class and function that a checkpoint names and that no tensor needs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...

    def __setitem__(self, *_: object) -> None: ...

    def extend(self, _: object) -> None: ...


class _TensorUnpickler(pickle.Unpickler):
    """A pickle can call only what `find_class` gives it."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_parameter"):
            rebuild = super().find_class(module, name)
            return lambda *arguments: rebuild(*arguments)  # a pickle can also edit what it is given
        return _inert_class()


def _inert_class() -> type:
    return type("Inert", (_Inert,), {})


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
        raise InputError(
            f"{path} is damaged, or is not a .safetensors or PyTorch file of weights."
        ) from error


def _unpickle_tensors(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_inert_class(), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)

    # `weights_only` refuses the format from before PyTorch 1.6, which MMDetection's zoo is in.
    restricted_pickle = SimpleNamespace(
        __name__="restricted_pickle",
        Unpickler=_TensorUnpickler,
        load=lambda file, **options: _TensorUnpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=restricted_pickle, weights_only=False)
