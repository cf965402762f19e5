"""TRL's and verl's ways of calling a reward, and what it may give back."""

import json
import threading

import pytest
from helpers import PLUGINS, SUMS, scripted

from rollout_worker import Worker
from tandem_rl import user_code
from tandem_rl.console import UserError
from trainer_worker import Trainer


def test_rewards_are_weighted_named_and_may_abstain(tiny):
    names = tuple(f"{PLUGINS}:{name}" for name in ("length", "first_only", "unscored"))
    group = scripted(tiny, ["ab"], ["a"], reward=names, reward_weights=(0.5, 10, 1))
    assert [e.reward for e in group] == [11.5, 1]
    assert group[1].rewards == {"length": 2, "first_only": None, "unscored": None}
    assert [e.reward for e in scripted(tiny, ["a"], ["b"], reward=names[1:])] == [1, None]


@pytest.mark.parametrize("prompt", ["Hi", [{"role": "user", "content": "Hi"}]])
def test_rewards_get_trls_arguments(tiny, tmp_path, prompt):
    seen = tmp_path / "seen.json"
    (tmp_path / "spy.py").write_text(
        "import json\ndef spy(prompts, completions, level, trainer_state, **rest):\n"
        f"    open({str(seen)!r}, 'w').write(json.dumps([prompts, completions, level]))\n"
        "    return [0]"
    )
    scripted(
        tiny, ["Yo"], problem={"prompt": prompt, "level": 3}, reward=(f"{tmp_path}/spy.py:spy",)
    )
    completion = "Yo" if prompt == "Hi" else [{"role": "assistant", "content": "Yo"}]
    assert json.loads(seen.read_text()) == [[prompt], [completion], [3]]


@pytest.mark.parametrize(
    "name, error",
    [("broken", "out to lunch"), ("sleepy", "limit of 1 s"), ("picky", "can take ['answer', ")],
)
def test_a_failing_reward_is_an_error_and_never_a_zero(tiny, name, error):
    assert error in scripted(tiny, ["a"], reward=(f"{PLUGINS}:{name}",), reward_timeout_secs=1)


@pytest.mark.parametrize("as_dict", [False, True])
def test_verls_convention(tiny, tmp_path, as_dict):
    (tmp_path / "verl_style.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    score = (solution_str == ground_truth) * extra_info[data_source]\n"
        f"    return {{'score': score, 'acc': bool(score), 'pred': 'x'}} if {as_dict} else score"
    )
    row = {
        "data_source": "sums",
        "reward_model": {"ground_truth": "7"},
        "extra_info": {"sums": 2},
    }
    group = scripted(
        tiny, ["7"], ["8"], problem=row, reward=f"{tmp_path}/verl_style.py:compute_score"
    )
    assert [e.reward for e in group] == [2, 0]
    assert [e.rewards.get("acc") for e in group] == ([1, 0] if as_dict else [None] * 2)


@pytest.mark.parametrize("result", [{0: 0.9, 1: 0.1}, "10", b"10", {0, 1}, [1], ["1", "0"], 1.0])
def test_anything_but_a_list_of_numbers_is_an_error(tiny, result):
    assert "<lambda>" in scripted(tiny, ["a"], ["b"], reward=[lambda completions: result])


def test_verl_gets_all_that_follows_the_prompt_and_the_number_of_turns(tiny):
    seen = []

    def compute_score(solution_str, extra_info):
        seen.extend([solution_str, extra_info["num_turns"]])
        return 0

    scripted(tiny, ["calc(2 + 2)", "4"], task="calculator", reward=[compute_score])
    assert seen == ["calc(2 + 2)\nuser\nResult: 4\nassistant\n4", 4]


def test_one_function_cannot_change_what_the_next_sees(tiny):
    def vandal(completions, tags):
        completions[0] = ""
        tags[0].clear()
        return [0]

    def witness(completions, tags):
        return [len(completions[0]) + len(tags[0])]

    (episode,) = scripted(tiny, ["abc"], problem={"tags": [1, 2]}, reward=[vandal, witness])
    assert episode.reward == 5


def test_trls_helpers_tell_the_truth_at_staleness_1(run_here):
    def helped(completions, trainer_state, log_metric):
        for value in (1, 1, 1, 0):
            log_metric("share", value)
        log_metric("step", trainer_state.global_step)
        log_metric("epoch", trainer_state.epoch)
        return list(range(len(completions)))

    log = run_here(reward=[helped], max_staleness=1)
    assert [line["reward/share"] for line in log] == [0.75] * 4
    assert [line["reward/step"] for line in log] == [0, 1, 2, 3]
    assert [line["reward/epoch"] for line in log] == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize("as_file", [False, True])
def test_a_wrong_signature_ends_the_worker_at_its_first_group(tiny, tmp_path, as_file):
    reward = f"{PLUGINS}:picky" if as_file else lambda completions, capital: [0]
    flags = {"model_id": tiny, "dataset": SUMS, "output_dir": tmp_path, "max_response_length": 2}
    with (
        Trainer(**flags, reward=[reward], local_workers=0, listen="127.0.0.1:0") as trainer,
        pytest.raises(UserError, match="'capital'.*it can take .*'completions'"),
        Worker(trainer=trainer.address, reward=[reward]) as worker,
    ):
        stepping = threading.Thread(target=list, args=[trainer.steps()])
        stepping.start()
        worker.wait(60)
        trainer.stop()
        stepping.join()


def test_a_reward_that_names_environments_gets_the_live_ones(tiny, tmp_path):
    (tmp_path / "live.py").write_text(
        "def live(environments): return [len(e.turn.text) for e in environments]"
    )
    assert scripted(tiny, ["four"], reward=f"{tmp_path}/live.py:live")[0].reward == 4


def test_a_file_that_failed_to_import_is_run_afresh_once_it_is_mended(tmp_path):
    (path := tmp_path / "random.py").write_text("import no_such_package")  # its name is taken
    with pytest.raises(UserError, match="no_such_package"):
        user_code.load(f"{path}:reward")
    path.write_text("def reward():\n    return 7")
    assert user_code.load(f"{path}:reward")() == 7
