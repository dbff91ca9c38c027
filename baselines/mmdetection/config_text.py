"""The values in an MMDetection config. A config is Python source, which is parsed and never run."""

import ast
import re
from typing import Any

MAX_CHARACTERS = 1 << 20
MAX_VALUES = 200_000  # with every variable written out in full
# Early checkpoints hold each of the config's files after a line with its path, base files first.
_FILE_HEADING = re.compile(r"^/.*\.py\r?$", re.MULTILINE)


class Computed:
    """Stands for a value that only running the config would give."""

    def __repr__(self) -> str:
        return "computed by code"


def parse_config(text: str) -> dict[str, Any]:
    """The config's variables. Raises ValueError, with the cause, if they cannot be known."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_CHARACTERS:,} characters")
    reader = _Reader()
    config: dict[str, Any] = {}
    try:
        for source in _FILE_HEADING.split(text):
            _inherit(config, reader.variables_of(source))
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError("it is not valid Python, or is nested too deeply") from error
    return config


def _inherit(base: dict[str, Any], changes: dict[str, Any]) -> None:
    """Update `base` in place, as a config updates the one that it names in `_base_`."""
    for key, value in changes.items():
        both_dicts = isinstance(value, dict) and isinstance(base.get(key), dict)
        if both_dicts and not value.get("_delete_"):
            base[key] = dict(base[key])  # another variable may hold the same dict
            _inherit(base[key], value)
        else:
            base[key] = value


class _Reader:
    def __init__(self) -> None:
        self.variables: dict[str, Any] = {}
        self.sizes: dict[str, int] = {}  # the number of values in each variable
        self.count = 0

    def variables_of(self, source: str) -> dict[str, Any]:
        self.variables = {}
        for statement in ast.parse(source).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=expression):
                    count_before = self.count
                    self.variables[name] = self._value(expression)
                    self.sizes[name] = self.count - count_before
                case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
                    pass
                case _:
                    raise ValueError(f"its line {statement.lineno} is not a plain assignment")
        return self.variables

    def _value(self, expression: ast.expr) -> Any:
        self.count += self.sizes.get(expression.id, 1) if isinstance(expression, ast.Name) else 1
        if self.count > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")
        match expression:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return -number
            case ast.Name(id=name) if name in self.variables:
                return self.variables[name]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._value(item) for item in items]
            case ast.Dict(keys=keys, values=values):
                names = [self._value(key) if key else None for key in keys]
                return self._dict(names, values)
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                names = [keyword.arg for keyword in keywords]
                return self._dict(names, [keyword.value for keyword in keywords])
        return Computed()

    def _dict(self, keys: list[Any], expressions: list[ast.expr]) -> dict[Any, Any] | Computed:
        """A key of None stands for `**other`."""
        result = {}
        for key, expression in zip(keys, expressions, strict=True):
            value = self._value(expression)
            if key is None and isinstance(value, dict):
                result.update(value)
            elif isinstance(key, str | int):
                result[key] = value
            else:
                return Computed()
        return result
