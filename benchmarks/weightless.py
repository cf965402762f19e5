"""The work that no accelerator can speed up, shown by a model of width 4 that never stops.

python benchmarks/weightless.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import synthetic
from watch import ROOT, write_rows

from tandem_rl.config import Config
from tandem_rl.engine import decoder, devices, generation, sampler
from tandem_rl.engine.pretrained import Pretrained
from tandem_rl.tasks import builtin_problems


def write_model(folder: Path) -> Path:
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], 4)
    sizes |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    synthetic.write(folder, **sizes, eos_token_id=9999)  # beyond the vocabulary
    template = synthetic.TEMPLATE.replace("<|im_end|>", "")  # or that would end a reply
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def whole_command(folder: Path, model: Path) -> None:
    rows = write_rows(folder / "rows.jsonl", builtin_problems.sums()[0][:32])
    command = ["env", f"JAX_COMPILATION_CACHE_DIR={folder}/cache", sys.executable]
    command += [
        f"{ROOT}/rollout_worker.py",
        "--evaluate",
        f"--model_id={model}",
        f"--dataset={rows}",
    ]
    command += [f"--output_dir={folder}/out", "--decode_slots=256", "--max_response_length=2048"]
    started = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print(f"--evaluate of 256 episodes x 2,048 tokens: {time.monotonic() - started:.1f} s")


class Timed(sampler.Sampler):
    """Notes its thread's own CPU time for each round that neither starts nor ends a reply."""

    seconds: list[float]

    def _round(self) -> float | None:
        before, started = [bool(r.queued) for r in self._asking()], time.thread_time()
        timeout = super()._round()
        if before and all(before) and len(self._asking()) == len(before):
            self.seconds.append(time.thread_time() - started)
        return timeout


def host_time(folder: Path) -> None:
    devices.prepare()
    source = Pretrained(str(folder))
    model = decoder.build(source.arch, devices.first(), "heads", Config())
    weights = decoder.load(model, source.tensors())
    engine = Timed(model, generation.SamplingParams(()), slots=256)
    for context in (256, 1024, 4096):
        engine.seconds = []
        engine.generate(weights, [[1] * (context - 128)] * 256, [0], limit=256)
        usual = sorted(engine.seconds)[len(engine.seconds) // 2] / model.sizes.tokens_a_read
        print(f"host time for a token of 256 episodes, at context {context}: {usual * 1e3:.2f} ms")
    engine.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        whole_command(Path(scratch), weightless := write_model(Path(scratch, "model")))
        host_time(weightless)
