"""What staleness buys when one group of each step is far longer than the rest.

    python benchmarks/staleness.py

The model has random weights, but for a rule that its prompt's last letter sets: after L it never
stops, and after S it soon does. An epoch is one step, so every step has one long group.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import synthetic
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from watch import REWARDS, watch, write_rows

SHAPE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "head_dim": 64}
STEPS, WARM_UP, LONG = 16, 4, 256


def write_model(folder: Path) -> Path:
    synthetic.write(folder, **SHAPE, tie_word_embeddings=False)
    template = {"chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(template))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    for axis, (after, come) in enumerate([("L01234567", "01234567"), ("Sabc", "abc<|im_end|>")]):
        embedding[tokenizer.encode(after).ids, axis] = 1000  # far more than the layers add
        head[:, axis] = 0
        head[tokenizer.encode(come).ids, axis] = 1
    save_file(weights, folder / "model.safetensors")
    return folder


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = write_rows(Path(scratch, "rows.jsonl"), [{"prompt": letter} for letter in "LSSS"])
        flags = {"model_id": write_model(Path(scratch, "model")), "dataset": rows}
        flags |= {"reward": f"{REWARDS}:checksum", "batch_size": 4, "num_generations": 2}
        flags |= {"max_response_length": LONG, "max_steps": 1000}
        seconds = []
        for staleness in (0, 3):
            run = watch(
                "trainer_worker.py", flags | {"max_staleness": staleness}, lambda x: len(x) >= STEPS
            )
            lines = run["lines"][WARM_UP:STEPS]
            assert all(line["response_length_max"] == LONG for line in lines)
            seconds.append(np.mean([line["seconds"] for line in lines]))
            print(f"staleness {staleness}: {seconds[-1]:.2f} s a step", flush=True)
        print(f"{seconds[0] / seconds[1]:.2f} times as fast")


if __name__ == "__main__":
    main()
