"""A real trainer with a million-row dataset, fed for 1,000 steps by 64 protocol-only clients.

python benchmarks/soak.py
"""

import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import synthetic
from watch import ROOT, write_rows

import comms

CLIENTS, STEPS, ROWS = 64, 1000, 10**6


def pretend_to_play(address: str) -> None:
    client = comms.Client(address, {"room": 2, "code": []})
    episodes = [{"length": 2, "status": "finished", "reward": reward} for reward in (0, 1)]
    arrays = {"tokens": np.int32([1, 2, 1, 3]), "mask": np.uint8([0, 1, 0, 1])}
    arrays["logprobs"] = np.float32([0, -5, 0, -5])
    while (header := client.receive().header)["kind"] != "done":
        if header["kind"] == "weights":
            version = header["version"]
        for ticket in header.get("tickets", []):
            about = {"ticket": ticket["ticket"], "version": version, "episodes": episodes}
            client.send({"kind": "group", **about}, arrays)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as free:
        folder, address = Path(scratch), f"127.0.0.1:{free.getsockname()[1]}"
        free.close()
        rows = ({"prompt": f"What is {i} + 1?", "answer": i + 1} for i in range(ROWS))
        command = [sys.executable, ROOT / "trainer_worker.py", "--listen", address]
        command += ["--model_id", synthetic.write(folder / "model"), "--output_dir", folder / "run"]
        command += ["--dataset", write_rows(folder / "rows.jsonl", rows), "--local_workers=0"]
        command += [f"--batch_size={CLIENTS}", "--num_generations=2", f"--max_steps={STEPS}"]
        command += ["--save_every_n_steps=0"]
        started = time.monotonic()
        trainer = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
        for line in trainer.stdout:
            if "on each device" in line:
                print(f"ready, with {ROWS:,} rows, after {time.monotonic() - started:.1f} s")
                for _ in range(CLIENTS):
                    threading.Thread(target=pretend_to_play, args=[address], daemon=True).start()
            if line.startswith("step ") and (step := int(line.split()[1])) % 200 == 100:
                print(f"step {step}: {trainer.memory_info().rss / 1e6:.0f} MB", flush=True)
        status = trainer.wait()
        log = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
        waited = sum(x["trainer_wait_seconds"] for x in log[1:]) / sum(
            x["seconds"] for x in log[1:]
        )
        workers = {name for line in log for name in line if name.endswith("/groups")}
        print(
            f"{len(log)} steps from {len(workers)} clients in {time.monotonic() - started:.0f} s;"
        )
        print(f"the trainer waited for {waited:.0%} of the time")
        sys.exit(status)


if __name__ == "__main__":
    main()
