"""Distributed RL with nothing of Tandem but comms.py and advantages.py: a bandit, in NumPy.

    python examples/two_files.py

This is one_page.py's loop, cut in two. The trainer sends the weights, and then a ticket for each
group that it wants. The worker plays each ticket, and sends the group back.

So that the link stands out, a bandit takes the language model's place. That is a row of ten slot
machines, or arms, and pulling one is like a reply of one token. The policy is a softmax over them.

This process is the trainer, and it starts a worker. They share a private socket. Between hosts, the
trainer would make a `comms.Server`, and the worker would be given its HOST:PORT.
"""

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))  # so that it runs from a checkout

import advantages
import comms

PAYOUTS = np.array([0.1, 0.2, 0.05, 0.3, 0.1, 0.15, 0.95, 0.2, 0.1, 0.25])  # only the worker looks
STEPS = 40
GROUPS = 4  # in each step
PULLS = 16  # in each group. An episode is one pull.
LEARNING_RATE = 1.0


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(), dtype=np.float64)
    return weights / weights.sum()


def work(address: str) -> None:
    client = comms.Client(address, hello={})
    while (message := client.receive()).header["kind"] != "done":
        if message.header["kind"] == "weights":
            policy = softmax(message.arrays["logits"])
        for ticket in message.header.get("tickets", []):
            rng = np.random.default_rng(ticket)  # so any worker would play it the same way
            arms = rng.choice(len(policy), PULLS, p=policy)
            rewards = rng.random(PULLS) < PAYOUTS[arms]
            client.send({"kind": "group"}, {"arms": np.int32(arms), "rewards": np.float32(rewards)})
    client.close()


async def train(sock: socket.socket) -> None:
    link = await comms.Link.accept(sock)
    await link.receive()  # the worker's hello
    await link.send({"kind": "welcome"})
    logits = np.zeros(len(PAYOUTS), np.float32)
    for step in range(1, STEPS + 1):
        await link.send_weights(comms.Version(step - 1, {"logits": logits}))
        await link.send({"kind": "tickets", "tickets": [[step, i] for i in range(GROUPS)]})
        groups = [(await link.receive()).arrays for _ in range(GROUPS)]
        arms = np.stack([group["arms"] for group in groups])
        rewards = np.stack([group["rewards"] for group in groups])

        # The policy gradient. That of log p(arm), by the logits, is onehot(arm) - p.
        slopes = np.eye(len(logits))[arms] - softmax(logits)
        gradient = np.mean(advantages.grpo(rewards)[..., None] * slopes, axis=(0, 1))
        logits = np.float32(logits + LEARNING_RATE * gradient)  # up, toward more reward
        print(json.dumps({"step": step, "reward": float(rewards.mean())}), flush=True)
    await link.close({"kind": "done"})


def main() -> None:
    ours, theirs = socket.socketpair()
    command = [sys.executable, __file__, f"fd:{theirs.fileno()}"]
    with subprocess.Popen(command, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        asyncio.run(train(ours))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        work(sys.argv[1])
    else:
        main()
