"""The verdict on two implementations, by simulation and against scipy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from repro.metrics.agreement import Estimate, estimate, has_learned, judge

MARGIN = 2


def simulated(rng, true_difference, seeds, seed_noise, image_noise):
    """One study. All its seeds share the luck of the validation images."""
    observed = true_difference + rng.normal(0, image_noise) + rng.normal(0, seed_noise, (seeds, 1))
    resampled = observed + rng.normal(0, image_noise, 200)
    return estimate(np.hstack([observed, resampled]))


def verdicts(true_difference, *noise, studies=200):
    rng = np.random.default_rng(0)
    estimates = [simulated(rng, true_difference, *noise) for _ in range(studies)]
    return [judge(difference, MARGIN, both_learned=True).verdict for difference in estimates]


@pytest.mark.parametrize("image_noise", [0, 1, 5])
@pytest.mark.parametrize("seed_noise", [0.1, 2, 20])
@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_twice_the_margin_seldom_agrees(seeds, seed_noise, image_noise):
    assert verdicts(2 * MARGIN, seeds, seed_noise, image_noise).count("agrees") <= 10


@pytest.mark.parametrize("noise", [(2, 3, 0), (5, 5, 0), (5, 0.1, 5), (3, 5, 5)])
def test_equal_implementations_seldom_differ(noise):
    # 5% of 1,000 exceeds 70 once in 400 draws.
    assert verdicts(0, *noise, studies=1000).count("DIFFERS") <= 70


def test_little_noise_settles_it_either_way():
    assert set(verdicts(0, 3, 0.1, 0.1)) == {"agrees"}
    assert set(verdicts(2 * MARGIN, 3, 0.1, 0.1)) == {"DIFFERS"}


NOISE = st.floats(0, 5)


@given(st.floats(-5, 5), st.integers(2, 30), NOISE, NOISE, NOISE, NOISE)
def test_more_noise_never_narrows_the_interval(mean, seeds, of_seeds, of_images, more, still_more):
    quiet = Estimate(mean, seeds, of_seeds, of_images)
    noisy = Estimate(mean, seeds, of_seeds + more, of_images + still_more)
    assert noisy.reach() >= quiet.reach()


def test_with_no_noise_from_images_the_interval_is_students():
    differences = [0.3, -0.5, 1.1, 0.2]
    interval = estimate([[value] * 5 for value in differences]).interval
    assert interval == pytest.approx(stats.ttest_1samp(differences, 0).confidence_interval())


def test_the_seeds_that_it_asks_for_are_the_fewest_that_would_do():
    advice = judge(Estimate(0.5, 2, 1.0, 0.3), MARGIN, True).advice
    seeds = int(advice.split()[1])
    at = [judge(Estimate(0.5, count, 1.0, 0.3), MARGIN, True) for count in (seeds - 1, seeds)]
    assert [agreement.verdict for agreement in at] == ["unclear", "agrees"]
    assert "more validation images" in judge(Estimate(0, 3, 0.1, 2), MARGIN, True).advice


@pytest.mark.parametrize(
    ("gains", "learned"),
    [
        ([20, 21, 22], True),
        ([0, 0, 0], False),
        ([0.5] * 3, False),
        ([20, -9, 3], False),
        ([20], False),
    ],
)
def test_learning(gains, learned):
    assert has_learned([[gain] * 3 for gain in gains], MARGIN) == learned
