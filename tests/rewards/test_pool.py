"""Reward files run in helper processes, as their authors tested them."""

import asyncio
import contextlib
import json
import textwrap
import threading
from concurrent import futures

import psutil
import pytest
from helpers import OPEN, lines, make_runner, play, script, scripted, ticket
from tandem_rl.addons.user_code import in_process

from tandem_rl.tasks import calls


@pytest.fixture
def judge(tiny, tmp_path, monkeypatch):
    """Writes reward.py. Returns a way to score groups together: each is given its row's `n`."""
    monkeypatch.chdir(tmp_path)

    def judge(source, *specs, **settings):
        (tmp_path / "reward.py").write_text(textwrap.dedent(source))
        runner, weights = make_runner(tiny, reward=list(specs or ["reward.py:f"]), **settings)
        script(runner, [r"\boxed{0.5}"])

        def score(*numbers):
            groups = play(runner, weights, *(ticket(i, n=n) for i, n in enumerate(numbers)))
            return [group if isinstance(group, str) else group[0].reward for group in groups]

        return score

    return judge


def test_signals_work_in_several_helpers(judge):
    score = judge(
        """
        import signal, time
        def f(n):
            try:
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                signal.alarm(30)
                time.sleep(0.3)
                signal.alarm(0)
                return [1]
            except ValueError:
                return [0]""",
        reward_workers=2,
    )
    assert score(0) + score(1, 2, 3) == [1] * 4


@pytest.mark.peers
def test_math_verify_with_its_defaults_and_a_reward_of_trls_own(judge):
    score = judge("""
        from math_verify import parse, verify
        def f(completions, n):
            try:
                return [float(verify(parse(n[0]), parse(completions[0])))]
            except Exception:
                return [0]""")
    assert score(r"$\frac12$", "$2$", "$1/2$") == [1, 0, 1]


@pytest.mark.peers
def test_an_installed_reward_is_named_by_its_module(tiny):
    runner, weights = make_runner(tiny, reward="trl.rewards:accuracy_reward")
    script(runner, [r"\boxed{\frac{1}{2}}"], [r"\boxed{2}"])
    order = ticket(episodes=2, prompt=[{"role": "user", "content": "?"}], solution="$0.5$")
    assert [e.reward for e in play(runner, weights, order)[0]] == [1, 0]


def test_packages_relative_imports_and_spawned_pools(judge, tmp_path):
    (package := tmp_path / "graders").mkdir()
    (package / "__init__.py").touch()
    (package / "scale.py").write_text("TEN = 10")
    (package / "main.py").write_text("from .scale import TEN\ndef g(n): return [TEN]")
    source = """
        import multiprocessing
        def square(x): return x * x
        def f(n):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(square, n)"""
    assert judge(source, "reward.py:f", "graders/main.py:g", "graders.main:g")(3) == [29]


def test_two_rewards_each_get_their_own_helper_module(judge, tmp_path):
    for name, value in (("a", 1), ("b", 10)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper.py").write_text(f"VALUE = {value}")
        (tmp_path / name / "r.py").write_text("def f(n):\n import helper\n return [helper.VALUE]")
    assert judge("", "a/r.py:f", "b/r.py:f")(0) == [11]


@pytest.mark.parametrize(
    "kind, fault, message",
    [
        ("def", "nine = 9; nine**nine**nine**nine", "within its limit"),
        ("def", "import ctypes; ctypes.string_at(0)", "crashed"),
        ("def", "raise SystemExit", "SystemExit"),
        ("async def", "raise SystemExit", "SystemExit"),
        ("async def", "async with one_at_a_time: await asyncio.sleep(99)", "within its limit"),
    ],
)
def test_a_hang_or_a_crash_costs_one_call(judge, kind, fault, message):
    turn = "async with one_at_a_time: pass" if "async" in kind else "pass"
    source = f"""
        import asyncio
        one_at_a_time = asyncio.Semaphore(1)
        {kind} f(n):
            if n == [0]:
                {fault}
            {turn}
            return n"""
    score = judge(source, reward_timeout_secs=1.5)
    lost, *others = score(0) + score(1, 2) if "async with" in fault else score(0, 1, 2)
    assert message in lost
    assert others + score(3) == [1, 2, 3]


MEETING = """
    import asyncio, os, time
    {kind} f(n):
        open(f"here-{{n[0]}}", "w").close()
        while sum(name.startswith("here-") for name in os.listdir()) < 3:
            {wait}(0.01)
        return n"""


@pytest.mark.parametrize(
    "kind, wait, helpers", [("def", "time.sleep", 3), ("async def", "await asyncio.sleep", 1)]
)
def test_calls_overlap_if_they_are_async_or_more_helpers_are_asked_for(judge, kind, wait, helpers):
    score = judge(
        MEETING.format(kind=kind, wait=wait), reward_timeout_secs=30, reward_workers=helpers
    )
    assert score(1, 2, 3) == [1, 2, 3]  # none returns until all three are inside


def test_plain_calls_take_turns_and_a_long_wait_for_them_suggests_more_helpers(judge, capsys):
    score = judge("""
        import sqlite3, time
        database = sqlite3.connect(":memory:")
        def f(n):
            open("shared", "w").write(str(n[0]))
            time.sleep(0.5)
            return [database.execute("select ?", [int(open("shared").read())]).fetchone()[0]]""")
    assert score(*range(6)) == list(range(6))
    assert not capsys.readouterr().err
    score(0, 1, 2)
    assert capsys.readouterr().err.count("--reward_workers") == 1


@pytest.mark.parametrize("how", ["environments, n", "n, **rest"])
def test_a_reward_that_needs_the_workers_process_has_a_scripts_main_thread(
    start, tiny, tmp_path, how
):
    (tmp_path / "r.py").write_text(
        textwrap.dedent(f"""
        import signal, time
        def f({how}):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
                time.sleep(99 * (n[0] == 0))
                return [len({"environments" if "env" in how else "rest['environments']"})]
            except Exception:
                return [0]""")
    )
    (tmp_path / "d.json").write_text(
        json.dumps([{"prompt": "?", "n": n + ("env" not in how)} for n in range(4)])
    )
    options = f"--evaluate --model_id {tiny} --dataset d.json --reward r.py:f --output_dir out"
    options += " --temperature 0 --max_response_length 1 --reward_timeout_secs 0.5"
    assert "main thread" not in start("rollout_worker.py", *options.split()).ends()
    rewards = [episode["reward"] for episode in lines(tmp_path / "out/episodes.jsonl")]
    assert rewards == [None if "env" in how else 1, 1, 1, 1]  # a call that hangs costs only itself


@pytest.mark.parametrize("is_stubborn", [False, True])
def test_a_reward_that_hangs_as_the_connection_is_lost_costs_only_itself(is_stubborn):
    runner, released = in_process.InProcess(calls.Threads()), threading.Event()

    def hang():
        while not released.is_set():
            with contextlib.suppress(*[BaseException] if is_stubborn else []):
                released.wait(1)

    async def lose_and_go_on():
        await asyncio.sleep(0.2)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(runner.call("hang", hang, 60), 0.3)
        try:
            return await runner.call("one", lambda: 1, 10)
        finally:
            released.set()

    with futures.ThreadPoolExecutor() as threads:
        result = threads.submit(asyncio.run, lose_and_go_on())
        runner.lend_main_thread(lambda: not result.done())
    assert result.result() == 1


def test_a_task_and_a_reward_in_one_installed_module_share_its_globals(tiny, tmp_path, monkeypatch):
    (tmp_path / "a_game.py").write_text(
        "from tandem_rl.tasks import Task\nplayed = []\n"
        "class Game(Task):\n    def reset(self, row):\n"
        "        played.append(row)\n        return super().reset(row)\n"
        "def count(completions): return [len(played)]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert scripted(tiny, ["a"], task="a_game:Game", reward=["a_game:count"])[0].reward == 1


def test_a_reward_with_no_main_thread_is_warned_of_once(tiny, capsys):
    scripted(tiny, ["a"], reward=[lambda completions: [1]])
    assert capsys.readouterr().err.count("does not run on a main thread") == 1


def test_a_file_that_is_opened_on_import_is_opened_once(judge, tmp_path):
    score = judge("""
        import time
        LOG = open("log", "w")
        def f(n):
            time.sleep(0.3)
            print(n[0], file=LOG, flush=True)
            return n""")
    assert score(0) + score(1, 2, 3) == [0, 1, 2, 3]
    assert sorted((tmp_path / "log").read_text().replace("\n", "")) == list("0123")


def test_a_reward_sees_what_its_task_left_in_their_file_and_through_a_decorator(judge):
    source = """
        from tandem_rl.tasks import Task
        seen = []  # A sparse signal.
        class T(Task):
            def step(self, reply): seen.append(reply)
        def f(n): return [len(seen)]
        def careless(function): return lambda **given: function(**given)
        @careless
        def g(environments, **rest): return [environments[0] is not None]"""
    assert judge(source, task="reward.py:T")(0) == judge(source, "reward.py:g")(0) == [1]


def test_a_model_is_loaded_once_and_no_helper_outlives_the_worker(judge, tmp_path):
    before = psutil.Process().children()
    score = judge("""
        import functools, time
        @functools.cache
        def model():
            print("loaded", file=open("loads", "a"), flush=True)
        def f(n):
            model()
            time.sleep(0.2)
            return n""")
    assert score(*range(6)) == list(range(6))
    assert (tmp_path / "loads").read_text() == "loaded\n"
    OPEN.close()
    assert psutil.Process().children() == before
