import itertools
import math
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from advantages import drgrpo, grpo, reinforce_pp, rloo

reward = st.integers(-800, 800).map(lambda n: n / 8) | st.just(math.nan)
batches = arrays(float, st.tuples(st.integers(1, 4), st.integers(1, 9)), elements=reward)
each = pytest.mark.parametrize("estimator", [grpo, rloo, drgrpo])


def textbook(estimator, group, i):
    scored = [r for r in group if not math.isnan(r)]
    others = [r for j, r in enumerate(group) if j != i and not math.isnan(r)]
    if math.isnan(group[i]) or not others:
        return 0
    baseline = statistics.mean(others if estimator is rloo else scored)
    return (group[i] - baseline) / (statistics.stdev(scored) + 1e-6 if estimator is grpo else 1)


@each
@given(batches)
def test_matches_the_textbook_and_sums_to_zero(estimator, rewards):
    expected = [[textbook(estimator, g, i) for i in range(len(g))] for g in rewards.tolist()]
    np.testing.assert_allclose(estimator(rewards), expected, atol=1e-9)
    np.testing.assert_allclose(estimator(rewards).sum(axis=1), 0, atol=1e-9)


@each
@given(batches, st.integers(-50, 50), st.integers(1, 9), st.randoms())
def test_shift_scale_and_permutation(estimator, rewards, shift, scale, random):
    base = estimator(rewards)
    np.testing.assert_allclose(estimator(rewards + shift), base, atol=1e-9)
    scaled = base if estimator is grpo else base * scale
    np.testing.assert_allclose(estimator(rewards * scale), scaled, rtol=1e-4, atol=1e-9)
    order = random.sample(range(rewards.shape[1]), rewards.shape[1])
    np.testing.assert_allclose(estimator(rewards[:, order]), base[:, order], atol=1e-9)


@given(batches)
def test_reinforce_pp_divides_by_the_spread_of_the_whole_step(rewards):
    centered = np.array([[textbook(drgrpo, g, i) for i in range(len(g))] for g in rewards.tolist()])
    scored = centered[~np.isnan(rewards)].tolist()
    spread = statistics.stdev(map(float, scored)) if len(scored) > 1 else 0
    np.testing.assert_allclose(reinforce_pp(rewards), centered / (spread + 1e-6), atol=1e-9)


@given(arrays(float, st.tuples(st.just(2), st.integers(2, 9)), elements=st.floats(-9, 9)))
def test_rloo_is_rescaled_drgrpo(rewards):
    size = rewards.shape[1]
    np.testing.assert_allclose(rloo(rewards), size / (size - 1) * drgrpo(rewards), atol=1e-12)


@each
@pytest.mark.parametrize(
    "group", [np.full(7, 0.7, np.float32), [0.1] * 3, [5], [3, np.nan], [-1, -1, None], [np.nan]]
)
def test_ties_and_lone_episodes_give_exactly_zero(estimator, group):
    assert estimator([group]).tolist() == [[0] * len(group)]


@each
@pytest.mark.parametrize("rewards", [[1, 2], [[[1, 2]]], [[]], [[1, np.inf]], [[-np.inf, 0]]])
def test_bad_rewards_are_refused(estimator, rewards):
    with pytest.raises(ValueError, match=r"shape|finite"):
        estimator(rewards)


def test_rloo_gradient_is_unbiased_on_a_bandit():
    p, payout = np.array([0.2, 0.3, 0.5]), np.array([1.0, -2.0, 0.5])
    score = np.eye(3) - p  # d log p(arm) / d logits

    def expected_gradient(estimator):
        groups = np.array(list(itertools.product(range(3), repeat=4)))
        estimates = (estimator(payout[groups])[..., None] * score[groups]).mean(axis=1)
        return p[groups].prod(axis=1) @ estimates

    true = p * (payout - p @ payout)
    np.testing.assert_allclose(expected_gradient(rloo), true, atol=1e-12)
    np.testing.assert_allclose(expected_gradient(drgrpo), true * 3 / 4, atol=1e-12)
