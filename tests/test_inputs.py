"""Datasets, flags and recipes."""

import io
import json
import re
import types

import pyarrow.parquet
import pytest

import trainer_worker
from tandem_rl import flags
from tandem_rl.config import Config
from tandem_rl.console import UserError, say
from tandem_rl.data import builtin
from tandem_rl.data import problems as data
from tandem_rl.model import devices
from tandem_rl.rewards.numeric import gold_number

ROWS = [{"prompt": "Café: 1, and 2?", "answer": "3"}, {"prompt": "Half\nof 3?", "answer": "1.5"}]
JSONL = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
CSV = 'prompt,answer\n"Café: 1, and 2?",3\n"Half\nof 3?",1.5\n'


def load(path, content, **settings):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    problems = data.training(Config(dataset=str(path), **settings))
    return [
        (problems[i]["prompt"], gold_number(problems[i]["answer"])) for i in range(len(problems))
    ]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", ("\n" + JSONL + "\n \n").replace("\n", "\r\n").encode("utf-8-sig")),
        (
            "a.jsonl",
            JSONL.replace('"3"', "3").replace('"1.5"', "1.5").replace("prompt", "Question"),
        ),
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-16")),
        ("a.json", JSONL),
        ("a.CSV", CSV),
        ("a.csv", CSV.replace("\n", "\r").encode("cp1252")),
        ("a.csv", ("My sums, 2025\n\n" + CSV + ",\n\n").encode("utf-8-sig")),
        ("a.csv", CSV.replace("prompt,answer", " QUESTION , Final Answer,")),
        ("a.csv", 'sep=;\nprompt;answer\nCafé: 1, and 2?;3\n;\n"Half\nof 3?";1,5'),
        ("a.tsv", CSV.replace('",', '"\t').replace("t,a", "t\ta").encode("utf-16")),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, content):
    assert load(tmp_path / name, content) == [(row["prompt"], float(row["answer"])) for row in ROWS]


def test_parquet_messages_and_named_columns(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    table = pyarrow.Table.from_pylist([{"talk": messages, "gold": 2}])
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    assert load(path, path.read_bytes(), prompt_column="Talk", answer_column="gold") == [
        (messages, 2)
    ]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", JSONL + '\n{"prompt": ', "line 3: not valid JSON"),
        ("a.jsonl", JSONL + '\n\n{"prompt": "x"}', "line 4: no answer column"),
        ("a.jsonl", '{"prompt": [1], "answer": 1}', "line 1: the prompt must be text"),
        ("a.json", json.dumps(ROWS)[:-1], "cut off"),
        ("a.csv", CSV + "1, and 2,3\n", "line 5: 3 cells"),
        ("a.csv", CSV + '"open,3\n', "line 5: .*quotation"),
        ("a.csv", CSV + ",3\n", "line 5: the prompt is empty"),
        ("a.csv", CSV + "x,3 or 4\n", "line 5: .*not one plain number"),
        ("a.csv", CSV + "x,(12)\n", "line 5: .*not one plain number"),
        ("a.csv", CSV + "x,12-\n", "line 5: .*not one plain number"),
        ("a.csv", CSV + "x,#DIV/0!\n", "line 5: .*not one plain number"),
        ("a.csv", CSV + "Total,4.5\n", "line 5: .*spreadsheet's total"),
        ("a.csv", "prompt;answer\nx;1.500", "line 2: is 1.500 a decimal"),
        ("a.csv", "prompt;answer\nx;1,500", "line 2: is 1,500 a decimal"),
        ("a.csv", "question,problem,answer\na,b,1", "--prompt_column"),
        ("a.csv", "text,answer\na,1", "no prompt column"),
        ("a.csv", "prompt,answer\nСколько,1".encode("cp1251"), "line 2: unknown encoding"),
        ("a.csv", "", "no rows"),
        ("a.xlsx", "", "save the dataset as"),
    ],
)
def test_a_broken_file_is_named_with_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(tmp_path / name, content)


def test_any_text_can_be_printed_and_none_steers_the_terminal():
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="latin-1")
    say("é\u4e2d\ud800\x1b[2J", terminal)
    assert terminal.buffer.getvalue() == b"\xe9\\u4e2d\\ud800\\x1b[2J\n"


def test_each_epoch_and_each_run_of_replacements_covers_every_row():
    problems = data.Problems("p", [{}] * 20)
    first, second = ([problems.draw(0, t) for t in range(s, s + 20)] for s in (0, 20))
    replacements = [problems.draw(0, 3, skipped) for skipped in range(1, 21)]
    assert sorted(first) == sorted(second) == sorted(replacements) == list(range(20))
    assert second != first != [problems.draw(1, t) for t in range(20)]


@pytest.mark.parametrize("make", [builtin.sums, builtin.products])
def test_held_out_pairs_never_occur_in_training(make):
    train, test = (
        {frozenset(re.findall(r"\d+", row["prompt"])) for row in rows} for rows in make()
    )
    assert len(test) == 128
    assert not train & test


def test_flags_override_the_recipe_in_either_spelling():
    config, typed = flags.parse("--recipe deepswe --batch-size 2 --no-enable_thinking".split(), "")
    assert (config.batch_size, config.enable_thinking, config.epsilon_high) == (2, False, 0.28)
    assert typed == {"batch_size", "enable_thinking"}


@pytest.mark.parametrize(
    "words, message",
    [
        ("--num_generations 1", "siblings"),
        ("--mini_batch_size 3", "must divide"),
        ("--temperature 0", "identical"),
        ("--top_p 0.9", "for --evaluate"),
        ("--learning_rate nan", "--learning_rate must be"),
        ("--batch_size 0", "at least 1"),
        ("--reward missing.py:f", "no file"),
        ("--task maths", "built-in tasks"),
        ("--reward_weights 1", "each of 0"),
        ("--worker_index 1", "rollout_worker.py"),
        ("--dataset x.csv --eval_every_n_steps 2", "--eval_dataset"),
        ("--recipe dmeo", "calculator, deepswe, demo"),
        ("--recipe typo.toml", "is it --batch_size"),
        ("--learning_rat3 1e-5", "is it --learning_rate"),
        ("--platform gpu", "JAX found.*Cpu"),
        ("--mesh_fsdp 2", "1 devices"),
    ],
)
def test_impossible_flags_are_refused_before_any_model_loads(
    words, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.toml").write_text("batch_sise = 3")
    with pytest.raises(SystemExit, match="2"):
        trainer_worker.main(f"--recipe demo --model_id nowhere {words}".split())
    assert re.search(message, capsys.readouterr().err)


def test_a_worker_takes_the_runs_settings_but_only_its_own_code():
    run = vars(Config(temperature=0.5, enable_thinking=True, task="evil.py:Task"))
    config = flags.worker_config(run, Config(), set())
    assert (config.temperature, config.enable_thinking, config.task) == (0.5, True, "math")
    assert not flags.worker_config(run, Config(), {"enable_thinking"}).enable_thinking
    with pytest.raises(UserError, match=r"--temperature 0\.5"):
        flags.worker_config(run, Config(), {"temperature"})


@pytest.mark.parametrize(
    "count, workers, expected",
    [(1, 1, [0]), (2, 1, [1]), (8, 1, [4, 5, 6, 7]), (4, 0, [0, 1, 2, 3])],
)
def test_local_workers_get_other_gpus_than_the_trainer_when_there_are_any(count, workers, expected):
    gpus = [types.SimpleNamespace(id=i, platform="gpu") for i in range(count)]
    assert [d.id for d in devices.trainer_devices(gpus, Config(local_workers=workers))] == expected
    assert devices.worker_devices(gpus, Config(worker_index=0), 0) == gpus[:1]
    with pytest.raises(UserError, match="beyond"):
        devices.worker_devices(gpus, Config(worker_index=count), count)
