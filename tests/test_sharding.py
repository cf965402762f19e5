"""Several devices and several trainer processes give the single-device result."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DIGITS, assert_each_ticket_once, exported, free_address, steps
from safetensors.numpy import load_file
from test_learner import GROUPS, make_learner

import trainer_worker
from tandem_rl.model import decoder as model
from tandem_rl.model import prefix_tree, sampler

UNEVEN = "--batch_size 3 --num_generations 5 --max_staleness 0 --adam_eps 1e-4 --beta 0.1".split()
WORKER = "--reward", DIGITS, "--trainer"


def assert_same_update(tiny, run, expected):
    start = load_file(tiny / "model.safetensors")
    ours, theirs = (
        np.concatenate([(weights[name] - start[name]).ravel() for name in start])
        for weights in (exported(run), exported(expected))
    )
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)
    for line, other in zip(steps(run), steps(expected), strict=True):
        assert line["grad_norm"] == pytest.approx(other["grad_norm"], rel=1e-4)


def share(trainer):
    whole, each = map(float, trainer.says(r"([\d.]+) MB, with ([\d.]+) MB on each").groups())
    return each / whole


def two_hosts(train, *args):
    meet = "--coordinator", free_address(), "--num_processes", 2, "--heartbeat_timeout_secs", 10
    return [train(*meet, "--process_id", i, *args) for i in range(2)]


@pytest.mark.slow
def test_four_devices_then_two_processes_equal_one_device(train, start, tiny, tmp_path):
    train(*UNEVEN, "--max_steps", 1, out="one").ends()
    trainer = train(*UNEVEN, "--max_steps", 1, "--local_workers", 0, devices=4)
    worker = start(
        "rollout_worker.py",
        *WORKER,
        trainer.address,
        "--mesh_fsdp",
        2,
        "--worker_index",
        1,
        devices=4,
    )
    assert "cpu:0, cpu:1, cpu:2, cpu:3" in trainer.ends()
    assert "on cpu:2, cpu:3" in worker.ends()
    assert share(trainer) == pytest.approx(1 / 4, abs=0.03)
    assert_same_update(tiny, tmp_path / "run", tmp_path / "one")

    train(*UNEVEN, "--max_steps", 3, out="one").ends()
    first, second = two_hosts(train, *UNEVEN, "--max_steps", 3, "--local_workers", 0)
    first.says("waiting for a worker")  # for twice the heartbeat timeout
    start("rollout_worker.py", *WORKER, first.address).ends()
    assert "resuming" in first.ends()
    assert "listening" not in second.ends()
    assert share(first) == pytest.approx(1 / 2, abs=0.03)
    assert_same_update(tiny, tmp_path / "run", tmp_path / "one")


@pytest.mark.slow
def test_stopping_all_processes_saves_and_a_dead_one_ends_the_other(train, tmp_path):
    options = "--max_steps 9999 --dtype bfloat16 --lora_rank 4".split()
    hosts = two_hosts(train, *options)
    hosts[0].says("step 2 ")
    for host in hosts:
        host.send_signal(signal.SIGTERM)
    for host in hosts:
        host.ends(143)
    assert_each_ticket_once(tmp_path / "run", int(hosts[0].says(r"stopped after step (\d+)")[1]))
    for victim in (0, 1):
        hosts = two_hosts(train, *options)
        hosts[0].says("(?s)resuming.*  reward")
        hosts[victim].kill()
        assert hosts[1 - victim].wait(90) != 0


@pytest.mark.slow
def test_local_workers_get_their_devices_and_the_runs_options(train, tmp_path):
    options = "--local_workers 2 --platform cpu --enable_thinking --dtype bfloat16 --max_steps 60"
    output = train(*options.split(), "--mesh_fsdp", 1, "--max_staleness", 0, devices=3).ends()
    assert "trainer on cpu:2, in bfloat16" in output
    for i in range(2):
        assert f"worker {i} on cpu:{i}, thinking True" in output
    assert max(line["logprob_gap"] for line in steps(tmp_path / "run")) < 0.02


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_bfloat16_train_and_decode_steps_lower_for_accelerators(tiny, platform):
    learner = make_learner(tiny, dtype="bfloat16")
    decoder, parts = learner.model, learner.parts
    pack = prefix_tree.pack([e.tokens for e, _ in GROUPS[0]], [e.mask for e, _ in GROUPS[0]])

    def train(policy, master, pack):
        def loss(weights):
            logp = model.token_logprobs(decoder, weights, pack, 1.0)[0]
            return trainer_worker.loss(learner.objective, logp, *[jnp.ones_like(logp)] * 5)[0]

        gradient = jax.tree.map(jnp.float32, jax.grad(loss)(policy))
        adamw = trainer_worker._adamw
        return [
            adamw((0.9, 0.99, 1e-8, 0), w, gradient[n], w, w, (1, 1e-6, 0))
            for n, w in master.items()
        ]

    def decode(policy, batch, cache, dice):
        x = model.forward(decoder, policy, batch, cache)
        return sampler._draw(
            decoder, 0, 1, model.head_weights(policy), x, jnp.arange(8), dice
        ), cache

    cache = [(jnp.zeros((64, 2, 16), jnp.bfloat16),) * 2] * 2
    tree = prefix_tree.prefix_tree([np.int32([1, 2])])
    batch = prefix_tree.lay_out(tree, np.arange(2), np.arange(2), 8, sampler.DECODE_BLOCK)
    for step, inputs in (
        (train, (parts["master"], pack)),
        (decode, (batch, cache, np.ones((8, 259), "f"))),
    ):
        lowered = jax.export.export(jax.jit(step), platforms=[platform])(parts["policy"], *inputs)
        assert lowered.platforms == (platform,)
        assert "bf16" in lowered.mlir_module()
        assert {str(out.dtype) for out in lowered.out_avals[:2]} <= {"float32", "int32"}
