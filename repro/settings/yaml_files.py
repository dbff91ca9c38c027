"""YAML to typed settings, with messages that say what is wrong and where."""

import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from repro.errors import InputError, unknown
from repro.files import read_limited
from repro.settings.recipe import Settings

MAX_YAML_BYTES = 1 << 20


def explain(error: ValidationError) -> str:
    """The first few of pydantic's complaints, each with its place."""
    return "; ".join(map(_complaint, error.errors()[:3]))


def _complaint(item: Any) -> str:
    place, message = ".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")
    if item["type"] == "literal_error":
        valid = re.findall(r"'(.*?)'", item["ctx"]["expected"]) or re.findall(
            r"\d+", item["ctx"]["expected"]
        )
        message = str(unknown("value", str(item["input"]), valid))
    return f"{place}: {message}" if place else message


def read_settings[Kind: Settings](path: Path, kind: type[Kind]) -> Kind:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a mapping with keys such as `settings`.")
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_limited(path, MAX_YAML_BYTES), str(path))


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would let a repeated section silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is repeated", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from error
