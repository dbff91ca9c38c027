"""Whether a score has dropped by a margin, given how noisy its measurement is."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

Verdict = Literal["pass", "fail", "inconclusive"]
CONFIDENCE = 0.95
_POWER = 0.8
_MOST_SEEDS = 1000


class Change(NamedTuple):
    """New less old, in points."""

    mean: float
    low: float  # the ends of its interval
    high: float
    visible_drop: (
        float  # the smallest that would put the whole interval below zero four times in five
    )
    more_seeds: int | None = None  # that would probably settle an inconclusive verdict

    def verdict(self, margin: float) -> Verdict:
        """Passes if a drop of `margin` is ruled out. Fails if a certain drop seems that large."""
        if not all(map(math.isfinite, self[:3])):
            return "fail"
        if self.low > -margin:
            return "pass"
        return "fail" if self.high < 0 and self.mean <= -margin else "inconclusive"


def paired_change(old: Sequence[float], new: Sequence[float], margin: float) -> Change:
    """From the scores of two or more seeds, before and after, by Student's t."""
    differences = np.subtract(new, old)
    mean, deviation = float(differences.mean()), float(differences.std(ddof=1))
    seeds = np.arange(len(differences), len(differences) + _MOST_SEEDS)
    error = deviation / np.sqrt(seeds)
    reach = stats.t.ppf((1 + CONFIDENCE) / 2, seeds - 1) * error
    visible = reach + stats.t.ppf(_POWER, seeds - 1) * error
    settled = np.flatnonzero(visible < (mean + margin if mean > -margin else -mean))
    more = max(1, int(settled[0])) if len(settled) else None
    return Change(mean, mean - float(reach[0]), mean + float(reach[0]), float(visible[0]), more)


def resampled_change(change: float, resampled: Sequence[float]) -> Change:
    """From the same change in bootstrap samples, by their percentiles."""
    low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    visible = (stats.norm.ppf((1 + CONFIDENCE) / 2) + stats.norm.ppf(_POWER)) * np.std(resampled)
    return Change(change, low, high, float(visible))
