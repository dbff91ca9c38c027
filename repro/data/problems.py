"""What reading a data set found wrong with it, gathered so that the user hears of all at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from repro.errors import InputError

Kind = Literal["error", "dropped", "repaired", "warning"]
MAX_EXAMPLES = 20


class Problem(NamedTuple):
    kind: Kind
    file: str
    what: str
    total: int
    examples: list[str]

    def describe(self, most: int) -> str:
        """With at most `most` examples."""
        text = f"{self.what} ({self.total})"
        if shown := self.examples[:most]:
            text += f": {', '.join(shown)}"
            if self.total > len(shown):
                text += f" and {self.total - len(shown)} more"
        return text


@dataclass
class Problems:
    found: list[Problem] = field(default_factory=list)

    def add(
        self,
        kind: Kind,
        file: object,
        what: str,
        cases: Sequence[object] | int,
        examples: Sequence[object] = (),
    ) -> None:
        """`cases` are the things at fault, or their number. If there are none, nothing is added."""
        if isinstance(cases, int):
            total = cases
        else:
            total, examples = len(cases), cases
        if total:
            shown = [str(example) for example in examples[:MAX_EXAMPLES]]
            self.found.append(Problem(kind, str(file), what, total, shown))

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.found if problem.kind == "error"]

    def raise_errors(self) -> None:
        if self.errors:
            lines = [f"{error.file}: {error.describe(MAX_EXAMPLES)}." for error in self.errors]
            raise InputError("\n".join(lines))

    def notes(self) -> list[str]:
        return [
            f"{problem.file}, {problem.kind}: {problem.describe(3)}."
            for problem in self.found
            if problem.kind != "error"
        ]
