"""Whether one row beats another: the paper's claims, and a user's row against the one it names."""

import statistics
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from repro.metrics.agreement import Estimate, estimate, seeds_to_settle, side_of_zero
from repro.report.comparison import Cell, Comparison, published_rows
from repro.settings.catalog import CONFIGS
from repro.settings.yaml_files import read_yaml

_PAPERS_VERDICTS = {1: "holds", 0: "unclear", -1: "reversed"}
_USERS_VERDICTS = {1: "better", 0: "unclear", -1: "worse"}


class Claim(NamedTuple):
    """That `row` scores higher than `against`."""

    row: str
    against: str
    metric: str
    published: float | None = None  # the paper's difference; None for a row of the user's
    remark: str = ""


class Judgement(NamedTuple):
    """What one implementation's runs say of a claim."""

    claim: Claim
    impl: str
    seeds: int  # that both rows ran
    difference: float
    interval: tuple[float, float] | None
    verdict: str
    advice: str  # what would probably settle an unclear one


@cache
def papers_claims() -> tuple[Claim, ...]:
    claims = []
    for entry in read_yaml(CONFIGS / "claims.yaml"):
        claim = Claim(**entry)
        higher, lower = (
            published_rows()["paper", row].scores[claim.metric]
            for row in (claim.row, claim.against)
        )
        claims.append(claim._replace(published=round(higher - lower, 1)))
    return tuple(claims)


def judgements(comparison: Comparison) -> list[Judgement]:
    """Of each claim, by each implementation that has run both of its rows with one seed."""
    lines = {line.row: line for line in comparison.lines}
    found = []
    for claim in _claims_of(comparison):
        for impl in comparison.implementations:
            cells = lines[claim.row].cells[impl], lines[claim.against].cells[impl]
            if judgement := _judge(claim, impl, *cells, comparison.setup.val_images):
                found.append(judgement)
    return found


def _claims_of(comparison: Comparison) -> Iterator[Claim]:
    intact = {line.row for line in comparison.lines if line.has_papers_architecture}
    yield from (claim for claim in papers_claims() if {claim.row, claim.against} <= intact)
    rows = {line.row for line in comparison.lines}
    for line in comparison.lines:
        if line.against and line.against in rows:
            yield Claim(line.row, line.against, comparison.headline)


def _judge(claim: Claim, impl: str, cell: Cell, rival: Cell, images: int) -> Judgement | None:
    """Runs are paired by seed, which gives them the same order of images."""
    scores, rival_scores = cell.values(claim.metric), rival.values(claim.metric)
    seeds = [seed for seed in scores if seed in rival_scores]
    if not seeds:
        return None
    mean = statistics.fmean(scores[seed] - rival_scores[seed] for seed in seeds)
    unclear = Judgement(claim, impl, len(seeds), mean, None, "unclear", "")

    resamples, rival_resamples = (
        [side.summaries[seed].resamples(claim.metric) for seed in seeds] for side in (cell, rival)
    )
    if not all(resamples + rival_resamples):
        return unclear._replace(advice="stored without resamples")
    if images < 2:
        return unclear._replace(advice="needs more images")
    difference = estimate(np.subtract(resamples, rival_resamples).tolist(), images)
    if difference is None:
        return unclear._replace(advice="try 3 seeds")

    side = side_of_zero(difference)
    verdicts = _USERS_VERDICTS if claim.published is None else _PAPERS_VERDICTS
    advice = "" if side else _advice(difference)
    return unclear._replace(interval=difference.interval, verdict=verdicts[side], advice=advice)


def _advice(difference: Estimate) -> str:
    room = abs(difference.mean)
    if seeds := seeds_to_settle(difference, room):
        return f"needs about {seeds} seeds"
    of_images_alone = difference._replace(seed_deviation=0).reach()
    return "needs very many seeds" if of_images_alone < room else "needs more images"
