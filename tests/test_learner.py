"""The objective, its accumulation and AdamW, against per-episode formulas."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import make_episode, slow_logprobs

import trainer_worker as trainer
from tandem_rl.config import Config
from tandem_rl.episode import Group
from tandem_rl.model import devices, lora
from tandem_rl.model.pretrained import Pretrained
from tandem_rl.run import metrics
from tandem_rl.run.metrics import Tally

MODES = ["token-mean", "sequence-mean-token-mean", "sequence-mean-token-scale"]
PROMPT = [9, 8, 7, 6]
GROUPS = [
    [
        (make_episode(PROMPT, [1, 2, 3, 4, 5]), 1.5),
        (make_episode(PROMPT, [1]), -0.5),
        (make_episode(PROMPT, [1, 2], [50], [6, 7]), -1.0),
    ],
    [(make_episode([9, 8, 5, 5], [3, 3, 3, 3, 3]), 0.0)] * 2,  # tied
    [(make_episode(PROMPT, [4, 4, 4, 4, 4]), 0.7), (make_episode(PROMPT, [2]), -0.7)],
]


def make_learner(folder, **settings):
    config, source = Config(max_response_length=10, **settings), Pretrained(str(folder))
    learner = trainer.Learner(config, devices.mesh_for(config))
    learner.build(json.dumps(source.config), 0)
    rng = np.random.default_rng(1)
    for name, tensor in source.tensors():
        learner.load("original", name, tensor)
    for name, tensor in lora.initial(source.arch, config) if config.lora_rank else source.tensors():
        learner.load("master", name, np.float32(tensor + rng.normal(0, 0.02, tensor.shape)))
    return learner


def slow_loss(learner, weights, start):
    c, sums, counts = learner.config, [], []

    def logprobs(w, episode):
        both = learner.parts["original"] | w
        return slow_logprobs(learner.model.arch, both, episode, c.temperature, jnp, c.lora_scale)

    for episode, advantage in (example for group in GROUPS for example in group):
        new, old, original = (logprobs(w, episode) for w in (weights, start, {}))
        ratio = jnp.exp(new - old)
        clipped = jnp.clip(ratio, 1 - c.epsilon, 1 + (c.epsilon_high or c.epsilon))
        weight = jnp.minimum(jnp.exp(old - episode.logprobs[episode.mask == 1]), 2)
        k3 = jnp.exp(original - new) - (original - new) - 1
        sums.append(
            jnp.sum(-weight * jnp.minimum(ratio * advantage, clipped * advantage) + c.beta * k3)
        )
        counts.append(episode.sampled)
    S, n = jnp.array(sums), np.array(counts)
    return dict(zip(MODES, [S.sum() / n.sum(), (S / n).mean(), (S / 10).mean()], strict=True))[
        c.loss_agg_mode
    ]


def assert_slow_gradient(learner, start, micro_batch_sizes=(None,)):
    slow = jax.jit(jax.value_and_grad(lambda w, start: slow_loss(learner, w, start)))
    loss, expected = slow(learner.parts["master"], start)
    for size in micro_batch_sizes:
        learner.config = Config(**vars(learner.config) | {"train_micro_batch_size": size})
        learner.gradient, tally = {}, Tally()
        divisor = trainer.sum_gradient(learner, GROUPS, tally)
        assert tally.line()["loss"] == pytest.approx(float(loss), rel=1e-4, abs=1e-6)
        assert learner.gradient.keys() == expected.keys()
        for name, total in learner.gradient.items():
            error = np.linalg.norm(total / divisor - expected[name])
            assert error <= 1e-4 * np.linalg.norm(expected[name]), (name, size)
    return tally.line()


@pytest.mark.parametrize("mode", MODES)
def test_every_micro_batch_size_gives_the_per_episode_gradient(tiny, mode):
    learner = make_learner(tiny, loss_agg_mode=mode, temperature=0.7)
    line = assert_slow_gradient(learner, learner.parts["master"], (None, 1, 2, 3, 4, 5))
    assert (line["episodes_trained"], line["tokens_trained"]) == (5, 16)  # not the tied group


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_second_update_is_clipped_against_the_start_with_kl_on_tied_groups(tiny, lora_rank):
    learner = make_learner(
        tiny, beta=0.3, epsilon=0.1, epsilon_high=0.28, lora_rank=lora_rank, learning_rate=0.01
    )
    start = dict(learner.parts["master"])
    learner.update(trainer.sum_gradient(learner, GROUPS, Tally()), 0.003, False)
    line = assert_slow_gradient(learner, start)
    assert 0 < line["clip_fraction"] < 1
    assert line["episodes_trained"] == 7
    learner.undo_step()
    np.testing.assert_equal(jax.device_get(learner.parts["policy"]), jax.device_get(start))
    assert learner.updates == 0
    assert not any(moment.any() for moment in learner.parts["mu"].values())


def test_the_objective_token_by_token():
    objective = trainer.Objective(0.8, 1.28, 2.0, 0.0)
    ratio = np.array([1.25, 1.3, 1.3, 0.7, 0.7, 1, 1, 1])
    advantage = np.array([1, 1, -1, 1, -1, 1, 1, 1.0])
    lag = np.array([1, 1, 1, 1, 1, 0.5, 5, 1 + 1e-5])  # p_start / p_sampler
    zero = np.zeros(8)
    slope, sums = trainer._loss_and_slope(
        objective, np.log(ratio), zero, -np.log(lag), zero, advantage, zero + 1
    )
    np.testing.assert_allclose(slope, [-1.25, 0, 1.3, -0.7, 0, -0.5, -2, -1], rtol=1e-6)
    assert sums["clipped"] == 2


@pytest.mark.parametrize("poison", [-200.0, np.nan])
def test_masked_tokens_cannot_reach_the_gradient(poison):
    logp, other = np.float32([-1, -1]), np.float32([-1, poison])
    for inputs in ((logp, other, other, other), (other, logp, logp, logp)):
        objective = trainer.Objective(0.8, 1.2, 2.0, 0.1)
        slope, sums = trainer._loss_and_slope(objective, *inputs, np.ones(2), np.float32([1, 0]))
        assert slope.tolist() == [-1, 0]
        assert np.isfinite(list(sums.values())).all()


def test_updates_equal_optax_on_the_whole_tree(tiny):
    settings = {"adam_b1": 0.8, "adam_b2": 0.9, "adam_eps": 1e-3, "weight_decay": 0.1}
    learner = make_learner(tiny, max_grad_norm=0.5, **settings)
    weights = jax.device_get(learner.parts["master"])
    adamw = optax.adamw(0.01, 0.8, 0.9, 1e-3, weight_decay=0.1)
    oracle, rng = optax.chain(optax.clip_by_global_norm(0.5), adamw), np.random.default_rng(0)
    state, update = oracle.init(weights), jax.jit(oracle.update)
    for size in (1, 1e-4, 0, 1):  # clipped, not clipped, all groups tied, clipped
        mean = {name: np.float32(rng.normal(0, size, w.shape)) for name, w in weights.items()}
        learner.gradient = {name: jnp.array(4 * g) for name, g in mean.items() if size}
        assert learner.update(4, 0.01, True) == pytest.approx(
            float(optax.tree.norm(mean)), rel=1e-4
        )
        change, state = update(mean, state, weights)
        weights = optax.apply_updates(weights, change)
    for name, weight in weights.items():
        np.testing.assert_allclose(learner.fetch("policy", name), weight, atol=1e-6)


def test_a_gradient_that_is_not_finite_changes_nothing(tiny):
    learner = make_learner(tiny)
    before = jax.device_get(learner.parts)
    learner.gradient = {name: jnp.full_like(w, jnp.nan) for name, w in before["master"].items()}
    assert np.isnan(learner.update(1, 0.1, True))
    np.testing.assert_equal(jax.device_get(learner.parts), before)
    assert (learner.updates, learner.gradient) == (0, {})


def test_small_updates_add_up_in_the_master_while_the_policy_is_rounded():
    config = Config(dtype="bfloat16")
    learner = trainer.Learner(config, devices.mesh_for(config))
    learner.load("master", "w", np.ones((2, 2), np.float32))
    for _ in range(100):
        learner.gradient = {"w": jnp.full((2, 2), 0.1)}
        learner.update(1, 1e-6, True)
    np.testing.assert_allclose(learner.fetch("master", "w"), 0.9999, atol=2e-6)
    assert learner.fetch("policy", "w").dtype == jnp.bfloat16


def test_learning_rate_warms_up_and_decays():
    config = Config(learning_rate=1, warmup_steps=2, max_steps=6, lr_schedule="cosine")
    expected = [0.5, 1, *optax.cosine_decay_schedule(1, 4)(np.arange(4)).tolist()]
    assert [trainer.learning_rate(config, s) for s in range(1, 7)] == pytest.approx(expected)


def test_overlong_episodes_leave_the_loss_but_not_the_baseline():
    config = Config(overlong_filter=True, advantage_estimator="rloo")
    facts = [
        ("finished", 1),
        ("truncated", 0),
        ("timed_out", 0),
        ("out_of_turns", 0),
        ("failed", None),
    ]
    episodes = [make_episode([1], [2], status=status, reward=reward) for status, reward in facts]
    found = trainer.group_advantages(config, Group(0, 0, 0, 0, episodes))
    assert found == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3, 0])
    assert [trainer.in_loss(config, e) for e in episodes] == [True] + [False] * 4
    assert [trainer.in_loss(Config(), e) for e in episodes] == [True] * 4 + [False]


def test_metrics_are_sums_over_counts_and_maxima():
    tally = Tally()
    tally.add_group(Group(0, 0, 0, 2, [make_episode([1], [2] * 7, reward=1)]), step=5)
    nine = [make_episode([1], [2], reward=0)] * 9
    tally.add_group(Group(1, 0, 3, 4, [*nine, make_episode([1], [2])]), step=5)
    line = tally.line()
    assert (line["reward"], line["staleness_max"], line["response_length_max"]) == (0.1, 2, 7)
    assert (line["tokens_sampled"], line["episodes_unscored"], line["worker/3/groups"]) == (
        17,
        1,
        1,
    )


def test_pass_at_k_and_the_importance_weighted_estimate():
    rewards = [[1, 0, 0, 0], [0, 0, 0, None], [1, 1, 0.5, 1]]
    groups = [Group(0, 0, 0, 0, [make_episode([1], [2], reward=r) for r in row]) for row in rewards]
    result = metrics.evaluation([*groups, Group(0, 0, 0, 0, [])], 9)
    assert (result["problems"], result["prompts_skipped"]) == (3, 1)
    assert [result[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx(
        [1 / 3, (3 / 6 + 1) / 3, 2 / 3]
    )
    assert result["pass@1_stderr"] == pytest.approx(np.std([0.25, 0, 0.75], ddof=1) / 3**0.5)
    estimate = metrics.off_policy(np.log([3, 1]) + 900, np.array([1, 0]))
    assert list(estimate.values()) == pytest.approx([0.5, 0.75, 16 / 10])
