"""Whether two scores differ, given the luck of seeds and of validation images."""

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
    images: int | None = None  # how many those are; None takes them to be many
    resamples: int = 0  # how many gave `image_error`

    def reach(self, seeds: Array | int | None = None) -> Array:
        """Half the width of the 95% interval, with these seeds or with other numbers of them.

        Each part keeps its own quantile. Pooled degrees of freedom would let more noise from the
        images narrow the interval.
        """
        count = np.asarray(self.seeds if seeds is None else seeds)
        of_seeds = stats.t.ppf(_TAIL, count - 1) * self.seed_deviation / np.sqrt(count)
        return np.hypot(of_seeds, self._image_quantile() * self.image_error)

    def _image_quantile(self) -> float:
        if self.images is None:
            return stats.norm.ppf(_TAIL)
        # Resamples of a few images understate their spread. That spread is also uncertain, since
        # neither the images nor the resamples are many.
        freedom = 1 / (1 / (self.images - 1) + 1 / (self.resamples - 1))
        return stats.t.ppf(_TAIL, freedom) * (self.images / (self.images - 1)) ** 0.5

    @property
    def interval(self) -> tuple[float, float]:
        reach = float(self.reach())
        return self.mean - reach, self.mean + reach


class Agreement(NamedTuple):
    verdict: Literal["agrees", "DIFFERS", "unclear"]
    difference: float
    interval: tuple[float, float] | None = None
    advice: str = ""  # what would settle an unclear one


def estimate(differences: Resampled, images: int | None = None) -> Estimate | None:
    """None with one seed, or for runs that were stored without resamples."""
    if len(differences) < 2 or not all(map(len, differences)):
        return None
    values = np.array(differences)
    observed, resampled = values[:, 0], values[:, 1:].mean(axis=0)
    deviations = observed.std(ddof=1), resampled.std(ddof=1)
    return Estimate(observed.mean(), len(observed), *deviations, images, len(resampled))


def side_of_zero(difference: Estimate) -> Literal[-1, 0, 1]:
    """0 if the interval includes zero."""
    low, high = difference.interval
    return 1 if low > 0 else -1 if high < 0 else 0


def seeds_to_settle(difference: Estimate, room: float) -> int | None:
    """The fewest with which the interval would reach less far than `room`, if any would do."""
    seeds = np.arange(difference.seeds + 1, _MOST_SEEDS)
    enough = seeds[difference.reach(seeds) < room]
    return int(enough[0]) if len(enough) else None


def has_learned(gains: Resampled, margin: float) -> bool:
    """Models that gained less than the margin would lie within it whatever they computed."""
    gain = estimate(gains)
    return gain is not None and gain.interval[0] > 0 and gain.mean > margin


def judge(difference: Estimate, margin: float, both_learned: bool) -> Agreement:
    mean, (low, high) = difference.mean, difference.interval
    if side_of_zero(difference) and abs(mean) > margin:
        return Agreement("DIFFERS", mean, (low, high))
    if not both_learned:
        return Agreement("unclear", mean, (low, high), "not shown that both learned")
    if -margin < low and high < margin:
        return Agreement("agrees", mean, (low, high))
    return Agreement("unclear", mean, (low, high), _what_would_settle(difference, margin))


def _what_would_settle(difference: Estimate, margin: float) -> str:
    size = abs(difference.mean)
    if seeds := seeds_to_settle(difference, room=size if size > margin else margin - size):
        return f"about {seeds} seeds would settle it"
    return "seeds alone would not settle it; it needs more validation images"
