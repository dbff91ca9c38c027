"""YAML to typed settings, with messages that say what is wrong and where."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from repro.errors import InputError, unknown
from repro.files import read_limited
from repro.settings.recipe import Settings

MAX_YAML_BYTES = 1 << 20
MAX_YAML_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")


def explain(error: ValidationError) -> str:
    """The first few of pydantic's complaints, each with its place."""
    return "; ".join(map(_complaint, error.errors()[:3]))


def _complaint(item: Any) -> str:
    place = ".".join(map(str, item["loc"]))
    message = item["msg"].removeprefix("Value error, ")
    if item["type"] == "literal_error":
        expected = item["ctx"]["expected"]
        valid = re.findall(r"'(.*?)'", expected) or re.findall(r"\d+", expected)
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


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except RecursionError as error:
        raise InputError(f"{origin} is nested too deeply, or holds itself.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from error


class _Loader(yaml.SafeLoader):
    """PyYAML, less its surprises: a repeated key silently replaces the first, aliases multiply a
    file's size without bound, 0100 is 64, 1:30 is 90, and 2026-13-45 is a broken date."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0] and _WHOLE_NUMBER.fullmatch(value):
            return _TAG + "int"
        is_surprise = tag in (_TAG + "int", _TAG + "timestamp") or (
            tag == _TAG + "float" and ":" in value
        )
        return _TAG + "str" if is_surprise else tag

    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, sizes={}) > MAX_YAML_VALUES:
            problem = f"with its aliases written out, it has over {MAX_YAML_VALUES:,} values"
            raise yaml.MarkedYAMLError(problem=problem)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag == _TAG + "int":
                return int(node.value)
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError) as error:  # as in !!bool maybe
            problem = f"this is no {node.tag.removeprefix(_TAG)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value!r} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _expanded_size(node: yaml.Node, sizes: dict[yaml.Node, int]) -> int:
    """`sizes` has the nodes that were counted already, so each is visited once."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // 100
    if node not in sizes:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = chain.from_iterable(node.value) if is_mapping else node.value
        sizes[node] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[node]
