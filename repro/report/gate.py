"""A gate's outcome for the terminal, a pull request, a CI server and a script."""

import math
import re
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

from repro.files import write_text
from repro.metrics.significance import CONFIDENCE, Change, Verdict
from repro.report.breakdown import BreakdownReport
from repro.report.breakdown_files import remove_breakdown, write_breakdown
from repro.report.grid import Grid

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


class Check(NamedTuple):
    level: str
    part: str
    metric: str
    before: float | None
    after: float | None
    verdict: Literal["pass", "fail", "inconclusive", "not judged"]
    remark: str = ""
    change: Change | None = None  # where the measurement is noisy

    @property
    def name(self) -> str:
        return f"{self.part} {self.metric}".strip()

    def numbers(self) -> list[str]:
        """The reference, now, the change, its interval and the drop that could be seen."""
        if self.before is None or self.after is None:
            return ["n/a", "n/a", "", "", ""]
        scores = [f"{self.before:.2f}", f"{self.after:.2f}", f"{self.after - self.before:+z.2f}"]
        if not self.change:
            return [*scores, "", ""]
        interval = f"{self.change.low:+.2f} to {self.change.high:+.2f}"
        return [*scores, interval, f"{self.change.visible_drop:.2f}"]

    def as_json(self) -> dict[str, Any]:
        if not self.change:
            return self._asdict()
        change = {name: _finite(value) for name, value in self.change._asdict().items()}
        return self._asdict() | {"change": change}


class Outcome(NamedTuple):
    data: str
    checks: list[Check]  # those of a level together
    explanation: list[str]
    breakdown: BreakdownReport | None = None

    @property
    def verdict(self) -> Verdict:
        verdicts = {check.verdict for check in self.checks}
        if "fail" in verdicts:
            return "fail"
        judged = {check.level for check in self.checks if check.verdict == "pass"}
        every_level_passed = judged and judged == {check.level for check in self.checks}
        return "pass" if every_level_passed and "inconclusive" not in verdicts else "inconclusive"

    def tables(self) -> list[Grid]:
        interval = f"{CONFIDENCE:.0%} interval"
        header = ["", "reference", "now", "change", interval, "could see", "verdict"]
        sections = [
            [[f"{level}: {check.name}", *check.numbers(), check.verdict] for check in checks]
            for level, checks in groupby(self.checks, lambda check: check.level)
        ]
        remarks = [
            f"{check.level.capitalize()}: {check.remark.removesuffix('.')}."
            for check in self.checks
        ]
        notes = list(dict.fromkeys(remarks))
        if any(check.change for check in self.checks):
            notes.append("Could see: the smallest drop that would have shown four times in five.")
        title = f"Gate on {self.data}: {self.verdict.upper()}"
        verdicts = Grid(title, header, sections, [*notes, *self.explanation], range(1, 6))
        return [verdicts, *self.breakdown.tables()] if self.breakdown else [verdicts]

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "data": self.data,
            "checks": [check.as_json() for check in self.checks],
            "explanation": self.explanation,
            "breakdown": self.breakdown and self.breakdown.as_json(),
        }

    def save(self, folder: Path) -> None:
        # The headings go two levels down, to fit into a pull request.
        markdown = "\n".join(f"##{table.markdown()}" for table in self.tables())
        write_text(folder / "gate.md", markdown)
        write_text(folder / "junit.xml", self._junit())
        if self.breakdown:
            write_breakdown(self.breakdown, folder)
        else:
            remove_breakdown(folder)

    def _junit(self) -> str:
        suite = ElementTree.Element("testsuite", name="fpn-repro gate", tests=str(len(self.checks)))
        tags = {
            "fail": "failure",
            "inconclusive": "error",
            "not judged": "skipped" if self.verdict == "pass" else "error",
        }
        for check in self.checks:
            case = ElementTree.SubElement(suite, "testcase", classname=check.level, name=check.name)
            if check.verdict in tags:
                message = f"{check.verdict}: {' to '.join(check.numbers()[:2])}; {check.remark}"
                problem = ElementTree.SubElement(case, tags[check.verdict], message=message)
                problem.text = "\n".join(self.explanation)
        for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(count, str(len(suite.findall(f"*/{tag}"))))
        xml = ElementTree.tostring(suite, encoding="unicode")
        # XML has no way to write these characters, and a file's name may hold them.
        xml = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", " ", xml)
        return f'<?xml version="1.0" encoding="utf-8"?>\n{xml}\n'


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
