"""A reference to a user's class, `FILE.py:Class` or `package.module:Class`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from repro.code_digest import Code, code_under
from repro.errors import InputError, ReproError, unknown
from repro.files import digest


class Location(NamedTuple):
    root: Path  # the folder that its imports of the user's other files start from
    module: str
    class_name: str
    is_file: bool


def locate(reference: str) -> Location:
    """Nothing is run."""
    where, _, class_name = reference.rpartition(":")
    if where.endswith(".py"):
        file = Path(where).expanduser().resolve()
        if not file.is_file():
            raise InputError(f"There is no file {file}, which should hold the class {class_name}.")
        if "." in file.stem:
            raise InputError(f"Python cannot import {file}. Give it a name with one dot.")
        return Location(file.parent, file.stem, class_name, is_file=True)

    package = where.partition(".")[0]
    found = importlib.util.find_spec(package) if package.isidentifier() else None
    if not found:
        raise InputError(
            f"{reference!r} is neither FILE.py:Class nor a class of an installed package, such as "
            "package.module:Class."
        )
    top = next(iter(found.submodule_search_locations or [found.origin or ""]))
    return Location(Path(top).parent, where, class_name, is_file=False)


def code_of(reference: str) -> Code:
    """The user's files that the class needs, and the libraries that those import."""
    root, module, _, is_file = locate(reference)
    try:
        return code_under(root, module, whole_folder=is_file)
    except SyntaxError as error:
        raise InputError(
            f"{reference} cannot be read:\n{''.join(traceback.format_exception_only(error))}"
        ) from error


def by_content(reference: str) -> str:
    """Equal for references to the same code, wherever it lies."""
    return f"{locate(reference).class_name}@{code_of(reference).digest()}"


def load_class(reference: str) -> Any:
    root, name, class_name, is_file = locate(reference)
    with users_frames([reference]):
        module = _run_file(root, name, reference) if is_file else importlib.import_module(name)
    found = getattr(module, class_name, None)
    if not inspect.isclass(found):
        classes = [name for name, value in vars(module).items() if inspect.isclass(value)]
        raise unknown(f"class in {module.__file__}", class_name, classes)
    return found


@contextmanager
def users_frames(references: Iterable[str]) -> Iterator[None]:
    """An exception that passed through the user's files becomes a message with those frames."""
    try:
        yield
    except ReproError:
        raise
    except Exception as error:
        files = {file for reference in references for file in _files_of(reference)}
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if Path(frame.filename) in files]
        if not theirs:
            raise
        lines = [*traceback.format_list(theirs), *traceback.format_exception_only(error)]
        raise InputError(f"Your code failed:\n{''.join(lines).rstrip()}") from error


def _files_of(reference: str) -> list[Path]:
    root = locate(reference).root
    return [root / name for name in code_of(reference).files]


def _run_file(folder: Path, name: str, reference: str) -> Any:
    """Under a name of its own, so that it hides no library, and is run again once it is edited."""
    files = code_of(reference).files
    unique_name = f"{name}_{digest([str(folder), files])}"
    if unique_name not in sys.modules:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # for its imports of the files beside it
        _forget_modules_of({folder / file for file in files})
        spec = importlib.util.spec_from_file_location(unique_name, folder / f"{name}.py")
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[unique_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[unique_name]
            raise
    return sys.modules[unique_name]


def _forget_modules_of(files: set[Path]) -> None:
    """Or an edited helper would stay as this process first imported it."""
    names = {str(file) for file in files}
    for name, module in list(sys.modules.items()):
        if name != "__main__" and getattr(module, "__dict__", {}).get("__file__") in names:
            del sys.modules[name]
