"""Read other projects' weight files without running any code in them."""

import pickle
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from repro.errors import InputError

_ZIP_SIGNATURE = b"PK\x03\x04"
_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_foreign(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a .safetensors or PyTorch file, and MMDetection's `meta` if it has one."""
    try:
        content: Any = load_file(path) if path.suffix == ".safetensors" else _read_pytorch(path)
        tensors = {
            name.removeprefix("module."): values
            for name, values in content.get("state_dict", content).items()
            if isinstance(values, Tensor) and not name.endswith("num_batches_tracked")
        }
        meta = content.get("meta")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # unpickling a damaged file can raise nearly anything
        raise InputError(
            f"{path} is damaged, or is not a .safetensors or PyTorch file of weights."
        ) from error
    return tensors, meta if isinstance(meta, dict) else {}


def _read_pytorch(path: Path) -> Any:
    with path.open("rb") as file:
        # Only the first bytes tell: `zipfile.is_zipfile` can be misled by a tensor's values.
        if not file.peek().startswith(_ZIP_SIGNATURE):
            return _read_old_format(file, path.stat().st_size)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_inert_class(), name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _read_old_format(file: BufferedReader, file_bytes: int) -> Any:
    """The format from before PyTorch 1.6, which MMDetection's model zoo is in: five pickles,
    then each storage's length and values.

    `torch.load` takes it only with `weights_only=False`. A restricted unpickler does not make
    that safe, since the loader around it can be told to write a `.patch` file anywhere.
    """
    storages: dict[str, Tensor] = {}

    def next_pickle() -> Any:
        return _TensorUnpickler(file, storages, file_bytes).load()

    if next_pickle() != torch.serialization.MAGIC_NUMBER:
        raise pickle.UnpicklingError("not a PyTorch file")
    next_pickle()  # the version of the format, which never changed
    next_pickle()  # the sizes of C's types on the machine that wrote it
    content = next_pickle()
    for key in next_pickle():
        storage = storages.pop(key)
        length = int.from_bytes(file.read(8), "little")
        bytes_read = file.readinto(storage.view(torch.uint8).numpy().data)
        if length != len(storage) or bytes_read != storage.nbytes:
            raise pickle.UnpicklingError("a storage is cut short")
    if storages:
        raise pickle.UnpicklingError("a storage has no values")
    return content


class _TensorUnpickler(pickle.Unpickler):
    """Makes tensors as views of `storages`, which are left for the caller to fill."""

    def __init__(self, file: BufferedReader, storages: dict[str, Tensor], file_bytes: int) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages = storages
        self.bytes_left = file_bytes

    def find_class(self, module: str, name: str) -> Any:
        """A pickle can call only what this gives it. It can also edit that, so each is new."""
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, start, shape, strides, *_: storage.as_strided(
                    shape, strides, start
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case (("torch" | "torch.cuda"), _) if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        return _inert_class()

    def persistent_load(self, reference: Any) -> Tensor:
        match reference:
            case ("storage", torch.dtype() as dtype, key, _, int(length), None) if length >= 0:
                if key not in self.storages:
                    self.bytes_left -= length * dtype.itemsize
                    if self.bytes_left < 0:
                        raise pickle.UnpicklingError("the storages are larger than the file")
                    self.storages[key] = torch.empty(length, dtype=dtype)
                return self.storages[key]
        raise pickle.UnpicklingError("a reference to something other than a storage")


class _Inert:
    """Stands in for every class and function that a checkpoint names and that no tensor needs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...

    def __setitem__(self, *_: object) -> None: ...

    def extend(self, _: object) -> None: ...


def _inert_class() -> type:
    return type("Inert", (_Inert,), {})
