"""A whole rollout worker for the math task, from comms.py and transformers alone.

python trainer_worker.py --recipe demo --local_workers 0
python examples/minimal_worker.py 127.0.0.1:7700

It leaves out reconnecting, LoRA, tools and speed. docs/protocol.md describes the messages.
"""

import re
import sys
from collections.abc import Iterator

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import comms

client = comms.Client(sys.argv[1], {"room": 16, "code": []})
config, chat = client.welcome["config"], client.welcome["chat"]
model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**client.welcome["model"]))
model = model.float().eval()
backend = Tokenizer.from_str(chat["tokenizer"])
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **chat["named_tokens"])
tokenizer.chat_template = chat["template"]


@torch.no_grad()
def sample(prompt: list[int], ticket: dict) -> Iterator[tuple[list[int], list[float]]]:
    """Not `generate`, which would apply the checkpoint's top-k and other sampling defaults."""
    torch.manual_seed(hash(tuple(ticket["seed"])))
    ids, cache, steps = torch.tensor([prompt] * ticket["episodes"]), None, []
    for _ in range(config["max_response_length"]):
        out = model(ids, past_key_values=cache, use_cache=True)
        logp = (out.logits[:, -1] / (ticket["temperature"] or 1e-6)).log_softmax(-1)
        ids, cache = logp.exp().multinomial(1), out.past_key_values
        steps.append((ids, logp.gather(1, ids)))
    for tokens, logprobs in zip(
        *(torch.cat(x, 1).tolist() for x in zip(*steps, strict=True)), strict=True
    ):
        ends = [i + 1 for i, token in enumerate(tokens) if token in chat["end_tokens"]]
        yield tokens[: min(ends, default=None)], logprobs[: min(ends, default=None)]


def play(ticket: dict, version: int) -> None:
    messages = [{"role": "user", "content": ticket["problem"]["prompt"]}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    episodes, tokens, mask, logprobs = [], [], [], []
    for ids, logp in sample(prompt, ticket):
        numbers = re.findall(r"\d+", tokenizer.decode(ids, skip_special_tokens=True))
        reward = float(numbers[-1:] == [str(ticket["problem"]["answer"])])
        status = "finished" if ids[-1] in chat["end_tokens"] else "truncated"
        episodes.append({"length": len(prompt + ids), "status": status, "reward": reward})
        tokens += prompt + ids
        mask += [0] * len(prompt) + [1] * len(ids)
        logprobs += [0] * len(prompt) + logp
    header = {"kind": "group", "ticket": ticket["ticket"], "version": version, "episodes": episodes}
    arrays = {"tokens": np.int32(tokens), "mask": np.uint8(mask), "logprobs": np.float32(logprobs)}
    client.send(header, arrays)


while (message := client.receive()).header["kind"] != "done":
    if message.header["kind"] == "weights":
        version = message.header["version"]
        for name, tensor in message.arrays.items():
            model.get_parameter(name).data = torch.from_numpy(tensor.astype(np.float32))
    for ticket in message.header.get("tickets", []):
        play(ticket, version)
