"""Whether two implementations score alike, given the luck of seeds and of validation images."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
lazy from scipy import stats

from repro.data.split import Array

type Resampled = Sequence[Sequence[float]]  # [seeds, 1 + resamples], as a `Summary` holds them

_TAIL = 0.975  # of a 95% interval
_MOST_SEEDS = 1000


class Estimate(NamedTuple):
    """The mean over seeds of a paired difference, in points."""

    mean: float
    seeds: int
    seed_deviation: float  # of one seed's difference
    image_error: float  # of the mean, from the choice of validation images

    def reach(self, seeds: Array | int | None = None) -> Array:
        """Half the width of the 95% interval, with these seeds or with other numbers of them.

        Each part keeps its own quantile. Pooled degrees of freedom would let more noise from the
        images narrow the interval.
        """
        count = np.asarray(self.seeds if seeds is None else seeds)
        of_seeds = stats.t.ppf(_TAIL, count - 1) * self.seed_deviation / np.sqrt(count)
        return np.hypot(of_seeds, stats.norm.ppf(_TAIL) * self.image_error)

    @property
    def interval(self) -> tuple[float, float]:
        reach = float(self.reach())
        return self.mean - reach, self.mean + reach


class Agreement(NamedTuple):
    verdict: Literal["agrees", "DIFFERS", "unclear"]
    difference: float
    interval: tuple[float, float] | None = None
    advice: str = ""  # what would settle an unclear one


def estimate(differences: Resampled) -> Estimate | None:
    """None with one seed, or for runs that were stored without resamples."""
    if len(differences) < 2 or not all(map(len, differences)):
        return None
    values = np.array(differences)
    observed, resampled = values[:, 0], values[:, 1:].mean(axis=0)
    return Estimate(observed.mean(), len(observed), observed.std(ddof=1), resampled.std(ddof=1))


def has_learned(gains: Resampled, margin: float) -> bool:
    """Models that gained less than the margin would lie within it whatever they computed."""
    gain = estimate(gains)
    return gain is not None and gain.interval[0] > 0 and gain.mean > margin


def judge(difference: Estimate, margin: float, both_learned: bool) -> Agreement:
    mean, (low, high) = difference.mean, difference.interval
    if (low > 0 or high < 0) and abs(mean) > margin:
        return Agreement("DIFFERS", mean, (low, high))
    if not both_learned:
        return Agreement("unclear", mean, (low, high), "not shown that both learned")
    if -margin < low and high < margin:
        return Agreement("agrees", mean, (low, high))
    return Agreement("unclear", mean, (low, high), _what_would_settle(difference, margin))


def _what_would_settle(difference: Estimate, margin: float) -> str:
    size = abs(difference.mean)
    room = size if size > margin else margin - size
    seeds = np.arange(difference.seeds + 1, _MOST_SEEDS)
    enough = seeds[difference.reach(seeds) < room]
    if len(enough):
        return f"about {enough[0]} seeds would settle it"
    return "seeds alone would not settle it; it needs more validation images"
