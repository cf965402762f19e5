"""Everything in examples/, and the DeepSWE recipe, through the real scripts."""

import json
import os
import subprocess
import sys

import psutil
import pytest
from helpers import ROOT, SUMS, assert_each_ticket_once, call, lines, steps, until
from test_episodes import scripted

EXAMPLES = ROOT / "examples"


def test_the_example_rewards_and_tasks(tiny):
    names = tuple(f"{EXAMPLES}/reward.py:{name}" for name in ("correct", "brief"))
    assert [e.reward for e in scripted(tiny, ["4"], ["= 5"], reward=names)] == [1.5, 0.25]
    for name, replies in {
        "GuessByTalking": ["50", "4"],
        "GuessWithTools": [call("guess", number=50), call("guess", number=4), "Done"],
    }.items():
        (episode,) = scripted(tiny, replies, task=f"{EXAMPLES}/tasks.py:{name}")
        assert episode.reward == 1
        assert "Lower." in [message["content"] for message in episode.messages]


@pytest.mark.peers
def test_the_minimal_worker_feeds_the_real_trainer(start, tiny, tmp_path):
    assert len((EXAMPLES / "minimal_worker.py").read_text().splitlines()) < 80
    (tmp_path / "d.json").write_text(json.dumps({"prompt": "Say 7", "answer": 7}))
    options = "--dataset d.json --batch_size 2 --num_generations 32 --max_response_length 16"
    options += " --max_steps 8 --learning_rate 0.01 --max_staleness 0 --local_workers 0"
    trainer = start(
        "trainer_worker.py", "--model_id", tiny, *options.split(), "--listen", "127.0.0.1:0"
    )
    trainer.says("MB on each")
    start("examples/minimal_worker.py", trainer.address).ends()
    trainer.ends()
    log = steps(tmp_path / "runs/run")
    assert max(line["logprob_gap"] or 0 for line in log) < 1e-4
    assert log[-1]["reward"] > log[0]["reward"] + 0.2


@pytest.mark.slow
def test_the_deepswe_recipe_runs_scaled_down(start, tiny, tmp_path):
    options = "--recipe deepswe --batch_size 2 --num_generations 4 --max_response_length 300"
    options += " --max_steps 2 --listen 127.0.0.1:0"
    start("trainer_worker.py", "--model_id", tiny, *options.split()).ends()
    assert_each_ticket_once(tmp_path / "runs/deepswe", 2)
    episodes = lines(tmp_path / "runs/deepswe/episodes.jsonl")
    assert {(e["status"], e["reward"]) for e in episodes} == {("finished", 0), ("truncated", 0)}
    assert "execute_bash" in episodes[0]["messages"][0]["content"]


@pytest.mark.slow
def test_the_ray_launcher_restarts_a_dead_worker_and_a_dead_trainer(hosts, start, tiny, tmp_path):
    log = tmp_path / "run/metrics.jsonl"
    address = "127.0.0.1:7700"
    cluster = "import ray, time; c = ray.init(num_cpus=3, include_dashboard=False, "
    cluster += "object_store_memory=10**8, _node_ip_address='127.0.0.1'); "
    cluster += "print(c['gcs_address'], flush=True); input()"
    # Ray looks for cloud services when it starts, so it gets a network with no way out.
    env = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": str(ROOT),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*hosts[0], sys.executable, "-c", cluster], env=os.environ | env, **pipes
    ) as head:
        env["RAY_ADDRESS"] = head.stdout.readline().strip()
        run = tmp_path / "run"
        options = (
            f"--model_id {tiny} --dataset {SUMS} --output_dir {run} --batch_size 2 --max_steps 200"
        )
        options += " --num_generations 4 --max_response_length 6 --save_every_n_steps 5"
        launcher = start(
            "examples/ray_launcher.py",
            "--workers",
            1,
            "--listen",
            address,
            "--",
            *options.split(),
            env=env,
            prefix=hosts[0],
        )
        for role, step in (("rollout_worker", 10), ("trainer_worker", 60)):
            assert until(lambda n=step: log.exists() and log.read_text().count("\n") > n, 180)
            family = psutil.Process(head.pid).children(recursive=True)
            (victim,) = (p for p in family if p.status() != "zombie" and role in p.cmdline())
            victim.kill()
        launcher.ends()
    assert_each_ticket_once(run, 200)
