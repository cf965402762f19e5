"""Places the trainer and some rollout workers on a Ray cluster, and restarts any that die.

TANDEM_TOKEN=... python examples/ray_launcher.py --workers 4 --trainer_gpus 4 --worker_gpus 1 \
    -- --recipe gsm8k --dataset /data/train.jsonl --output_dir /data/run

Ray only places processes: episodes and weights still go through comms.py. Every node needs Tandem
and any --task or --reward file. A trainer that Ray moves resumes if --output_dir is shared.
"""

import argparse
import os
import sys
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout_worker import Worker
from tandem_rl import flags
from tandem_rl.config import LOCAL
from tandem_rl.engine import devices
from trainer_worker import Trainer

RESTARTS = 10


@ray.remote(num_cpus=0)
class Noticeboard:
    """Where workers find the trainer, wherever it is now."""

    address = ""

    def post(self, address: str) -> None:
        self.address = address

    def read(self) -> str:
        return self.address


@ray.remote(max_retries=RESTARTS, max_calls=1)
def train(settings: dict[str, Any], board: Any) -> None:
    devices.prepare(settings.get("platform", "auto"))
    with Trainer(**settings) as trainer:
        board.post.remote(trainer.address.replace("0.0.0.0", ray.util.get_node_ip_address()))
        for _ in trainer.steps():
            pass


@ray.remote(max_retries=RESTARTS, max_calls=1, retry_exceptions=True)
def work(settings: dict[str, Any], board: Any) -> None:
    devices.prepare(settings["platform"])
    while True:
        if not (address := ray.get(board.read.remote())):
            time.sleep(1)
            continue
        with Worker(**settings, trainer=address) as worker:
            while ray.get(board.read.remote()) == address:
                if worker.wait(timeout=2):
                    return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--trainer_gpus", type=int, default=0)
    parser.add_argument("--worker_gpus", type=int, default=0)
    parser.add_argument("--listen", default="0.0.0.0:7700")
    parser.add_argument("trainer_flags", nargs="+")
    args = parser.parse_args()
    typed = flags.parse(args.trainer_flags, None)
    config = flags.configure(typed)
    token = os.environ.get("TANDEM_TOKEN") or sys.exit("set TANDEM_TOKEN=$(openssl rand -hex 32)")

    ray.init(runtime_env={"env_vars": {"TANDEM_TOKEN": token}})
    print("waiting for Ray to find room for the trainer and the workers", flush=True)
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    board = Noticeboard.options(scheduling_strategy=here).remote()
    settings = typed | {"local_workers": 0, "listen": args.listen}
    trainer = train.options(num_gpus=args.trainer_gpus).remote(settings, board)

    # Ray shows each worker only its own GPUs, so the trainer is left to number the workers.
    passed_on = {"task", "reward", *flags.in_scope(LOCAL)} - {"trainer", "worker_index"}
    own = {name: getattr(config, name) for name in passed_on}
    own["mesh_fsdp"] = args.worker_gpus or 1
    workers = [
        work.options(num_gpus=args.worker_gpus).remote(own, board) for _ in range(args.workers)
    ]

    running = [trainer, *workers]
    failed = 0
    while trainer in running:
        (done,), running = ray.wait(running)
        try:
            ray.get(done)
        except ray.exceptions.RayError as error:
            if done == trainer or (failed := failed + 1) == len(workers):
                sys.exit(str(error))
            print(f"a worker has given up, and the others go on: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
