"""Gives a command the flags that `repro.settings.request` declares, and prints its answer."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import wraps
from typing import Annotated, Any
lazy import json

from typer import Context, Exit, Option

from repro.settings.request import DataSource, Request
lazy from repro.report.finding import Finding

type Command = Callable[..., None]

Json = Annotated[bool, Option("--json", help="Print one JSON document instead of a table.")]
Rows = Annotated[str, Option(help="Rows to run, such as a,c or 2c,3c.", show_default=False)]
Impl = Annotated[str, Option(help="repro or mmdet.")]

# Groups of the request's fields
DATA = tuple(field.name for field in fields(DataSource))
SETTINGS = ("recipe", "profile", "anchors", "overrides")
MACHINE = ("precision", "device", "nproc", "compile")
FEATURES = ("feature_cache", "feature_cache_gb")
KEPT_RUNS = ("out", "scorer", "checkpoint_seconds", "resume", "tensorboard", *FEATURES)
ALL = (*DATA, *SETTINGS, *MACHINE, *KEPT_RUNS)
MANY_RUNS = ("jobs",)
SLURM_JOBS = ("partition", "account", "job_minutes", "job_cores")
# A command that takes these must act on them itself, as `reproduce` does.
DRY_RUN_AND_SLURM = ("dry_run", "slurm", *SLURM_JOBS)


def with_flags(*names: str, **defaults: Any) -> Callable[[Command], Command]:
    """The command's `request` is made from the flags `names`, some of which may have other
    `defaults`. Any other parameter that is a dataclass is made from flags for all its fields."""

    def decorate(command: Command) -> Command:
        flags = [_keyword("context", Context)]
        groups: dict[str, tuple[Any, list[str]]] = {}  # parameter -> its class and its flags
        for name, parameter in inspect.signature(command).parameters.items():
            kind: Any = parameter.annotation
            if not is_dataclass(kind):
                flags.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
                continue
            chosen = [field for field in fields(kind) if kind is not Request or field.name in names]
            groups[name] = kind, [field.name for field in chosen]
            for field in chosen:
                usual = [] if field.default is MISSING else field.default
                flags.append(_keyword(field.name, field.type, defaults.get(field.name, usual)))

        @wraps(command)
        def wrapper(context: Context, **values: Any) -> None:
            for name, (kind, field_names) in groups.items():
                given = {flag: values.pop(flag) for flag in field_names}
                given = {flag: value for flag, value in given.items() if value is not None}
                if kind is Request:
                    given["typed"] = frozenset(flag for flag in given if _was_typed(flag, context))
                values[name] = kind(**given)
            command(**values)

        wrapper.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {flag.name: flag.annotation for flag in flags}
        return wrapper

    return decorate


def _keyword(
    name: str, annotation: Any, default: Any = inspect.Parameter.empty
) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _was_typed(flag: str, context: Context) -> bool:
    source = context.get_parameter_source(flag)
    return source is not None and source.name == "COMMANDLINE"


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=1, allow_nan=False))


def conclude(finding: Finding, as_json: bool) -> None:
    if as_json:
        print_json(finding.data)
    else:
        finding.show()
    if finding.passed is False:
        raise Exit(1)
