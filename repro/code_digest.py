"""A hash of the code that some modules run, found by following their imports.

Comments, docstrings and layout are left out, since they change no number.
"""

import ast
import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from repro.files import PACKAGE, digest

_OUR_PACKAGES = ("repro", "baselines")
# Every other library counts as computing, so that a new one is covered without a word.
_NOT_COMPUTING = {"filelock", "platformdirs", "pydantic", "rich", "safetensors", "typer", "xxhash"}


class Code(NamedTuple):
    files: dict[str, str]  # path in the checkout -> digest
    libraries: dict[str, str]  # distribution -> version

    def digest(self) -> str:
        return digest([self.files, self.libraries])


def imported_code(*modules: str) -> Code:
    """Our `modules` and all that they import, lazily or not. Nothing is run."""
    return _follow(modules, PACKAGE.parent, lambda package: package in _OUR_PACKAGES)


def code_under(root: Path, module: str, *, whole_folder: bool) -> Code:
    """A user's `module`, with what it imports from its package, or from anywhere under `root`."""

    def is_users(package: str) -> bool:
        if package == module.partition(".")[0]:
            return True
        is_there = _file_of(package, root) or (root / package).is_dir()
        return whole_folder and bool(is_there) and not _is_taken(package)

    return _follow([module], root, is_users)


def _is_taken(package: str) -> bool:
    """The user's folder is searched last, so a library of the same name wins."""
    return package in sys.stdlib_module_names or package in (*_OUR_PACKAGES, *_distributions())


def _follow(modules: Iterable[str], root: Path, is_followed: Callable[[str], bool]) -> Code:
    files, libraries = {}, set()
    waiting, seen = list(modules), set()
    while waiting:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        package = module.partition(".")[0]
        if not is_followed(package):
            libraries.add(package)
        elif file := _file_of(module, root):
            file_digest, imports = _parse(file.read_bytes(), str(file))
            relative = file.relative_to(root)
            files[relative.as_posix()] = file_digest
            waiting += [_absolute(name, relative.parent.parts) for name in imports]
            waiting.append(module.rpartition(".")[0] or package)
    computing = libraries - _NOT_COMPUTING - {*_OUR_PACKAGES} - sys.stdlib_module_names
    return Code(dict(sorted(files.items())), dict(_versions(computing)))


def _absolute(name: str, package: tuple[str, ...]) -> str:
    """A name with a leading dot is relative to `package`, and each further dot goes one up."""
    rest = name.lstrip(".")
    if rest == name:
        return name
    ups = len(name) - len(rest) - 1
    return ".".join(filter(None, [*package[: len(package) - ups], rest]))


def _file_of(module: str, root: Path) -> Path | None:
    """None for a name that is no module, such as a function that is imported from one."""
    path = root.joinpath(*module.split("."))
    candidates = path.with_suffix(".py"), path / "__init__.py"
    return next((file for file in candidates if module and file.is_file()), None)


@cache
def _parse(source: bytes, file: str) -> tuple[str, list[str]]:
    """A file's digest, and the names that it imports."""
    tree = ast.parse(source, file)
    imports = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                imports += [alias.name for alias in node.names]
            case ast.ImportFrom():
                parent = "." * node.level + (f"{node.module}." if node.module else "")
                imports += [parent + alias.name for alias in node.names]
                imports.append(parent.removesuffix(".") if node.module else parent)
            case ast.Module() | ast.ClassDef() | ast.FunctionDef() if ast.get_docstring(
                node, False
            ):
                del node.body[0]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()[:10], imports


def _versions(packages: set[str]) -> Iterator[tuple[str, str]]:
    for package in sorted(packages):
        for distribution in _distributions().get(package, []):
            yield distribution, metadata.version(distribution)


_distributions = cache(metadata.packages_distributions)
