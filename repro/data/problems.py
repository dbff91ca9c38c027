"""What reading a data set found wrong with it, gathered so that the user hears of everything at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from repro.errors import InputError, listing

Kind = Literal["error", "dropped", "repaired", "warning"]
_EXAMPLES = 20


class Problem(NamedTuple):
    kind: Kind
    file: str
    what: str
    total: int
    examples: list[str]

    def describe(self, most: int) -> str:
        more = f" and {self.total - most} more" * (len(self.examples) >= most < self.total)
        examples = f": {listing(self.examples[:most], most)}{more}" * bool(self.examples and most)
        return f"{self.what} ({self.total}){examples}"


@dataclass
class Problems:
    found: list[Problem] = field(default_factory=list)

    def add(self, kind: Kind, file: object, what: str, cases: Sequence[object] | int) -> None:
        """Nothing is added if there are no `cases`."""
        total, examples = (cases, []) if isinstance(cases, int) else (len(cases), cases[:_EXAMPLES])
        if total:
            self.found.append(Problem(kind, str(file), what, total, [str(one) for one in examples]))

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.found if problem.kind == "error"]

    def raise_errors(self) -> None:
        if self.errors:
            raise InputError(
                "\n".join(f"{one.file}: {one.describe(_EXAMPLES)}." for one in self.errors)
            )

    def notes(self) -> list[str]:
        return [
            f"{one.file}, {one.kind}: {one.describe(3)}."
            for one in self.found
            if one.kind != "error"
        ]
