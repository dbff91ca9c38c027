"""A gate's outcome for the terminal, a pull request, a CI server and a script."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

from repro.files import write_text
from repro.metrics.significance import CONFIDENCE, Change, Verdict
from repro.report.grid import Grid

PARTS = {"rpn": "RPN", "detector": "detector"}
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

    def numbers(self) -> list[str]:
        if self.before is None or self.after is None:
            return ["n/a", "n/a", "", "", ""]
        noise = (
            [
                f"{self.change.low:+.2f} to {self.change.high:+.2f}",
                f"{self.change.visible_drop:.2f}",
            ]
            if self.change
            else ["", ""]
        )
        return [
            f"{self.before:.2f}",
            f"{self.after:.2f}",
            f"{self.after - self.before:+.2f}",
            *noise,
        ]


class Outcome(NamedTuple):
    data: str
    checks: list[Check]
    explanation: list[str]
    details: Sequence[Grid] = ()

    @property
    def verdict(self) -> Verdict:
        verdicts = {check.verdict for check in self.checks}
        if "fail" in verdicts:
            return "fail"
        judged = {check.level for check in self.checks if check.verdict == "pass"}
        every_level_passed = judged and judged == {check.level for check in self.checks}
        return "pass" if every_level_passed and "inconclusive" not in verdicts else "inconclusive"

    def tables(self) -> list[Grid]:
        header = [
            "",
            "reference",
            "now",
            "change",
            f"{CONFIDENCE:.0%} interval",
            "could see",
            "verdict",
        ]
        levels = {
            check.level: [one for one in self.checks if one.level == check.level]
            for check in self.checks
        }
        sections = [
            [[f"{one.level}: {one.part} {one.metric}", *one.numbers(), one.verdict] for one in own]
            for own in levels.values()
        ]
        remarks = dict.fromkeys(
            f"{one.level.capitalize()}: {one.remark.removesuffix('.')}." for one in self.checks
        )
        key = ["Could see: the smallest drop that would have shown four times in five."] * any(
            one.change for one in self.checks
        )
        title = f"Gate on {self.data}: {self.verdict.upper()}"
        return [
            Grid(title, header, sections, [*remarks, *key, *self.explanation], range(1, 6)),
            *self.details,
        ]

    def as_json(self) -> dict[str, Any]:
        checks = [
            check._asdict()
            | {
                "change": check.change
                and {k: _finite(v) for k, v in check.change._asdict().items()}
            }
            for check in self.checks
        ]
        return {
            "verdict": self.verdict,
            "data": self.data,
            "checks": checks,
            "explanation": self.explanation,
        }

    def save(self, folder: Path) -> None:
        write_text(
            folder / "gate.md", "\n".join(f"##{table.markdown()}" for table in self.tables())
        )
        suite = ElementTree.Element("testsuite", name="fpn-repro gate", tests=str(len(self.checks)))
        tags = {
            "fail": "failure",
            "inconclusive": "error",
            "not judged": "skipped" if self.verdict == "pass" else "error",
        }
        for check in self.checks:
            case = ElementTree.SubElement(
                suite, "testcase", classname=check.level, name=f"{check.part} {check.metric}"
            )
            if check.verdict in tags:
                message = f"{check.verdict}: {' to '.join(check.numbers()[:2])}; {check.remark}"
                ElementTree.SubElement(case, tags[check.verdict], message=message).text = "\n".join(
                    self.explanation
                )
        for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(count, str(len(suite.findall(f"*/{tag}"))))
        # XML has no way to write these characters, and a file's name may hold them.
        xml = re.sub(
            r"[\x00-\x08\x0b\x0c\x0e-\x1f]", " ", ElementTree.tostring(suite, encoding="unicode")
        )
        write_text(folder / "junit.xml", f'<?xml version="1.0" encoding="utf-8"?>\n{xml}\n')


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
