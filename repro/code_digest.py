"""A hash of the code that some modules run, found by following their imports.

Comments, docstrings and layout are left out, since they change no number.
"""

import ast
import hashlib
import sys
from collections.abc import Iterator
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
    """`modules` and all that they import, lazily or not. Nothing is run."""
    files, libraries = {}, set()
    waiting, seen = list(modules), set()
    while waiting:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        package = module.partition(".")[0]
        if package not in _OUR_PACKAGES:
            libraries.add(package)
        elif file := _file_of(module):
            file_digest, imports = _parse(file.read_bytes())
            files[file.relative_to(PACKAGE.parent).as_posix()] = file_digest
            waiting += [*imports, module.rpartition(".")[0] or package]
    computing = libraries - _NOT_COMPUTING - sys.stdlib_module_names
    return Code(dict(sorted(files.items())), dict(_versions(computing)))


def _file_of(module: str) -> Path | None:
    """None for a name that is no module, such as a function that is imported from one."""
    path = PACKAGE.parent.joinpath(*module.split("."))
    candidates = path.with_suffix(".py"), path / "__init__.py"
    return next((file for file in candidates if file.is_file()), None)


@cache
def _parse(source: bytes) -> tuple[str, list[str]]:
    """A file's digest, and the names that it imports. The project has no relative imports."""
    tree = ast.parse(source)
    imports = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                imports += [alias.name for alias in node.names]
            case ast.ImportFrom():
                imports += [str(node.module), *(f"{node.module}.{a.name}" for a in node.names)]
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
