"""Places the trainer and some rollout workers on a Ray cluster, and restarts any that die.

TANDEM_TOKEN=... python examples/ray_launcher.py --workers 4 --trainer_gpus 4 --worker_gpus 1 \
    -- --recipe gsm8k --dataset /data/train.jsonl --output_dir /data/run

Ray only places processes: episodes and weights still go through comms.py. Every node needs
Tandem installed and any --task or --reward file. A trainer whose node is lost is not moved.
"""

import argparse
import ctypes
import os
import signal
import subprocess
import sys

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tandem_rl import flags

RESTARTS = 10


@ray.remote(max_retries=RESTARTS, retry_exceptions=[ChildProcessError])
def run(module: str, words: list[str], token: str) -> int:
    """Status 2 means that a setting is wrong, which no restart would mend."""
    status = subprocess.call(
        [sys.executable, "-m", module, *words],
        env=os.environ | {"TANDEM_TOKEN": token},
        preexec_fn=lambda: ctypes.CDLL(None).prctl(1, signal.SIGTERM),  # end with Ray's task
    )
    if status not in (0, 2):
        raise ChildProcessError(f"{module} ended with status {status}")
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--trainer_gpus", type=int, default=0)
    parser.add_argument("--worker_gpus", type=int, default=0)
    parser.add_argument("--listen", default="0.0.0.0:7700")
    parser.add_argument("trainer_flags", nargs="+")
    args = parser.parse_args()
    config, _ = flags.parse(args.trainer_flags, None)
    token = os.environ.get("TANDEM_TOKEN") or sys.exit("set TANDEM_TOKEN to a long random secret")

    ray.init()
    print("waiting for Ray to find room for the trainer", flush=True)
    home = placement_group([{"CPU": 1, "GPU": args.trainer_gpus}])
    there = {"scheduling_strategy": PlacementGroupSchedulingStrategy(home)}
    host = ray.get(ray.remote(lambda: ray.util.get_node_ip_address()).options(**there).remote())
    words = [*args.trainer_flags, "--local_workers=0", f"--listen={args.listen}"]
    trainer = run.options(num_gpus=args.trainer_gpus, **there).remote(
        "trainer_worker", words, token
    )

    # Ray shows each worker only its own GPUs, so the trainer is left to number the workers.
    words = flags.spell(config, ["task", "reward", "platform", "decode_slots", "sandbox"])
    words += [f"--trainer={args.listen.replace('0.0.0.0', host)}"]
    words += [f"--mesh_fsdp={args.worker_gpus or 1}"]
    worker = run.options(num_gpus=args.worker_gpus)
    running = [
        trainer,
        *(worker.remote("rollout_worker", words, token) for _ in range(args.workers)),
    ]
    while trainer in running:
        done, running = ray.wait(running)
        if status := ray.get(done[0]):
            sys.exit(status)


if __name__ == "__main__":
    main()
