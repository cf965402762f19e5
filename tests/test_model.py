"""The prefix tree, the decoder and the sampler, against the textbook decoder."""

import json

import jax
import numpy as np
import pytest
import synthetic
from helpers import END, make_episode, make_player, play, slow_logits, slow_logprobs, ticket
from hypothesis import given
from hypothesis import strategies as st

import rollout_worker
from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.model import decoder as model
from tandem_rl.model import families, prefix_tree, pretrained, sampler


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1, max_size=8))
def test_each_prefix_is_one_node_that_sees_exactly_its_ancestors(sequences):
    tree = prefix_tree.prefix_tree([np.int32(s) for s in sequences])
    assert len(tree.tokens) == len({tuple(s[: i + 1]) for s in sequences for i in range(len(s))})
    nodes = np.arange(len(tree.tokens))
    batch = prefix_tree.lay_out(tree, nodes, nodes, prefix_tree.bucket(len(nodes), 4), 4)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert batch.tokens[path].tolist() == sequence
        for i, node in enumerate(path):
            keys, first, last = (a[node // 4] for a in batch[3:])
            assert keys[(first <= node) & (node < last)].tolist() == path[: i + 1].tolist()
            assert batch.positions[node] == i


def shapes(prompt, reply, count):
    episodes = [make_episode([1] * prompt, [i] * reply) for i in range(2, 2 + count)]
    pack = prefix_tree.pack([e.tokens for e in episodes], [e.mask for e in episodes])
    return tuple(array.shape for array in jax.tree.leaves(pack))


def test_shapes_are_few_and_attention_does_not_grow_with_the_group():
    assert shapes(17, 4, 4) == shapes(18, 4, 4) == shapes(19, 4, 4)
    assert len({prefix_tree.bucket(n, 64, 8) for n in range(1, 40000)}) < 60
    assert shapes(100, 128, 80)[3][1] == shapes(100, 128, 8)[3][1]


def test_a_long_prompt_is_shared_even_beyond_the_budget():
    group = [np.int32([1] * 500 + [i] * 10) for i in range(2, 10)]
    unrelated = [np.int32([i] * 40) for i in range(9)]
    assert list(map(len, prefix_tree.in_packs([group], np.asarray, 100))) == [8]
    assert list(map(len, prefix_tree.in_packs([group], np.asarray, 100, most=3))) == [3, 3, 2]
    assert list(map(len, prefix_tree.in_packs([unrelated], np.asarray, 130))) == [3, 3, 3]


def test_training_starts_before_the_last_group_arrives():
    arrivals = iter([np.int32([i] * 40)] for i in range(9))
    assert len(next(prefix_tree.in_packs(arrivals, np.asarray, 300))) == 2
    assert len(list(arrivals)) == 7


@pytest.mark.parametrize("in_pieces", [False, True])
def test_logprobs_and_gradients_match_the_textbook(tmp_path, monkeypatch, in_pieces):
    if in_pieces:  # the paths that long episodes take
        for limit in ("PACK_TOKENS", "ATTENTION_SCORES", "LOGITS"):
            monkeypatch.setattr(model, limit, 64 * 264 if limit == "LOGITS" else 1)
    family = {"model_type": "qwen2", "tie_word_embeddings": False} if in_pieces else {}
    source, decoder, weights = rollout_worker.load(Config(str(synthetic.write(tmp_path, **family))))
    ids = np.random.default_rng(0).integers(0, 264, (4, 70)).tolist()
    episodes = [
        make_episode(ids[0], ids[1][:30], ids[2][:9], ids[3][:31]),
        make_episode(ids[0], ids[1][:10] + ids[2][:60]),
    ]
    episodes.append(episodes[0])
    pack = prefix_tree.pack([e.tokens for e in episodes], [e.mask for e in episodes])

    def slow(w):
        return jax.numpy.concatenate(
            [slow_logprobs(source.arch, w, e, 0.7, jax.numpy) for e in episodes]
        )

    def fast(w):
        return model.token_logprobs(decoder, w, pack, 0.7)[0][:192]

    slope = np.float32(np.cos(np.arange(192)))
    logp, pull_back = jax.vjp(fast, weights)
    expected, gradient = jax.jit(lambda w: (slow(w), jax.grad(lambda w: slow(w) @ slope)(w)))(
        weights
    )
    np.testing.assert_allclose(logp, expected, atol=1e-4)
    for name, found in pull_back(slope)[0].items():
        np.testing.assert_allclose(
            found, gradient[name], atol=2e-4 * abs(gradient[name]).max() + 1e-5
        )
    p = jax.nn.softmax(slow_logits(source.arch, jax.device_get(weights), ids[0])[-1] / 0.7)
    entropy = model.token_logprobs(decoder, weights, pack, 0.7)[1][0]
    np.testing.assert_allclose(entropy, -(p * np.log(p)).sum(), atol=1e-4)


def assert_true_logprobs(player, weights, episodes, temperature):
    for episode in episodes:
        host = jax.device_get(weights)
        expected = slow_logprobs(player.sampler.model.arch, host, episode, temperature)
        np.testing.assert_allclose(episode.logprobs[episode.mask == 1], expected, atol=1e-4)


def test_sampler_records_true_logprobs_while_its_pool_grows_and_slots_refill(tiny, monkeypatch):
    monkeypatch.setattr(sampler, "FIRST_ROWS", 128)
    monkeypatch.setattr(sampler, "PREFILL_TOKENS", 64)
    player, weights = make_player(tiny, max_response_length=9, decode_slots=5)
    for first in (0, 3):  # the second round takes over the first one's rows
        orders = [ticket(n, 4, 0.5, prompt="ab"[n % 2] * (30 + n)) for n in range(first, first + 3)]
        for group in play(player, weights, *orders):
            assert_true_logprobs(player, weights, group, 0.5)
    assert len(player.sampler._cache[0][0]) == 256


def test_two_versions_in_flight_share_no_cache(tiny):
    player, old = make_player(tiny, max_response_length=5)
    new = {name: weight * 1.1 for name, weight in old.items()}
    player.start(ticket(0, 2), old)
    player.start(ticket(1, 2), new)
    while player.results.qsize() < 2:
        player.sampler.advance()
    for order, group in (player.results.get(), player.results.get()):
        assert_true_logprobs(player, [old, new][order["ticket"]], group, 1)


def test_a_prompt_is_computed_once_and_decoding_stops_early(tiny, monkeypatch):
    player, weights = make_player(tiny, max_response_length=500)
    player.sampler.end_tokens.update(range(128))
    computed = []

    def counting(decoder, weights, batch, cache):
        computed.append(int(batch.last.max()))
        return model.forward(decoder, weights, batch, cache)

    monkeypatch.setattr(sampler, "forward", counting)
    (group,) = play(player, weights, ticket(episodes=8))
    assert computed[0] == group[0].prompt_length
    assert len(computed) == max(e.sampled for e in group) < 30
    assert sum(computed[1:]) <= sum(e.sampled - 1 for e in group)


def test_samples_depend_on_the_ticket_and_not_on_the_batch(tiny):
    player, weights = make_player(tiny, max_response_length=6)
    together = play(player, weights, ticket(0, 4), ticket(1, 4))
    (alone,) = play(player, weights, ticket(1, 4))
    assert [e.tokens.tolist() for e in alone] == [e.tokens.tolist() for e in together[1]]
    assert len({e.tokens.tobytes() for group in together for e in group}) == 8


@pytest.mark.parametrize(
    "top_k, top_p, temperature", [(0, 1, 0.7), (3, 1, 1), (0, 0.3, 1), (0, 1, 0)]
)
def test_draws_follow_the_distribution(tmp_path, top_k, top_p, temperature):
    _, decoder, weights = rollout_worker.load(
        Config(str(synthetic.write(tmp_path, vocab_size=600)))
    )
    rng, head, count = np.random.default_rng(0), model.head_weights(weights), 20000
    x = rng.normal(size=(1, 32)).astype(np.float32)
    z = np.float64(model.logits(decoder, head, x))[0] / (temperature or 1e-6)
    p = np.exp(z - z.max()) / np.exp(z - z.max()).sum()
    order = np.argsort(-p)
    p[order[top_k or np.searchsorted(np.cumsum(p[order]), top_p - 1e-12) + 1 :]] = 0
    p /= p.sum()
    dice = np.c_[np.full(count, temperature), rng.gumbel(size=(count, sampler.FAN + 3))]
    tokens, _ = sampler._draw(decoder, top_k, top_p, head, x, np.zeros(count, int), dice)
    seen = np.bincount(tokens, minlength=600)
    assert (abs(seen - count * p) <= 5 * np.sqrt(count * p) + 1e-6).all()
    assert abs(seen[:256].sum() - count * p[:256].sum()) < 300


def test_every_end_token_stops_and_sampling_defaults_are_ignored(tmp_path):
    synthetic.write(tmp_path, pad_token_id=END)
    defaults = {"eos_token_id": list(range(80)), "top_k": 1, "repetition_penalty": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    player, weights = make_player(tmp_path, max_response_length=3)
    (group,) = play(player, weights, ticket(episodes=16))
    assert_true_logprobs(player, weights, group, 1)
    assert {e.status for e in group} == {"finished", "truncated"}
    for episode in group:
        ends = [token < 80 or token == END for token in episode.tokens[episode.mask == 1]]
        assert ends == (
            [False] * 3 if episode.status == "truncated" else [False] * (len(ends) - 1) + [True]
        )


@pytest.mark.parametrize(
    "change, name",
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
    ],
)
def test_unsupported_models_are_refused_by_name(change, name):
    with pytest.raises(UserError, match=name):
        families.read(synthetic.SHAPES["tiny"] | change)


def test_both_config_styles_give_the_same_rope():
    old = families.read(synthetic.SHAPES["tiny"] | {"rope_theta": 256, "rope_scaling": None})
    new = families.read(synthetic.SHAPES["tiny"] | {"rope_parameters": {"rope_theta": 256}})
    assert old.frequencies == new.frequencies == pytest.approx([2.0**-i for i in range(8)])


def test_sharded_files_round_trip_and_damage_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "SHARD_BYTES", 20000)
    source = pretrained.Pretrained(str(tiny))
    source.export(tmp_path, source.tensors(), "float32")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    np.testing.assert_equal(
        dict(pretrained.Pretrained(str(tmp_path)).tensors()), dict(source.tensors())
    )
    shards[1].write_bytes(shards[1].read_bytes()[:-9])
    with pytest.raises(UserError, match=shards[1].name):
        dict(pretrained.Pretrained(str(tmp_path)).tensors())
