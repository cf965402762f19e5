"""A reward runs as its author tested it, in a helper process or in the worker's own."""

import json
import sys
import textwrap

import psutil
import pytest
from helpers import OPEN, lines, make_runner, play, script, scripted, ticket

from tandem_rl import user_code
from tandem_rl.console import UserError


@pytest.fixture(autouse=True)
def forget_the_users_modules(tmp_path, monkeypatch):
    """Each test's files stand for another user's, though they have the same names."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(user_code, "_modules_in", {})
    yield
    for path in tmp_path.rglob("*.py"):
        sys.modules.pop(path.stem, None)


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


@pytest.mark.parametrize(
    "source",
    [
        "import helper\ndef f(n): return [helper.VALUE]",
        "import helper\nasync def f(n): return [helper.VALUE]",
        "def f(n):\n import helper\n return [helper.VALUE]",
    ],
    ids=["at the top", "async", "in the function"],
)
def test_a_module_that_two_folders_both_have_is_refused_by_name(judge, tmp_path, source):
    for name, value in (("a", 1), ("b", 10)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper.py").write_text(f"VALUE = {value}")
        (tmp_path / name / "r.py").write_text(source)
    try:
        (refusal,) = judge("", "a/r.py:f", "b/r.py:f")(0)
    except UserError as error:
        refusal = str(error)
    assert "helper" in refusal
    assert f"{tmp_path / 'a'} and {tmp_path / 'b'}" in refusal


def test_two_folders_may_each_have_a_reward_file_of_one_name(judge, tmp_path):
    for name, value in (("a", 1), ("b", 10)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "r.py").write_text(f"def f(n): return [{value}]")
    assert judge("", "a/r.py:f", "b/r.py:f")(0) == [11]


@pytest.mark.parametrize("arguments", ["n", "n, environments"])
def test_a_reward_may_change_its_folder(judge, tmp_path, arguments):
    (tmp_path / "elsewhere").mkdir()
    source = f"""
        import os
        def f({arguments}):
            os.chdir({str(tmp_path / "elsewhere")!r})
            return n
        def g(n):
            return [10] if n != [0] else os._exit(1)"""
    score = judge(source, "reward.py:f", "reward.py:g")
    assert score(1) + score(2) == [11, 12]
    assert "crashed" in score(0)[0]
    assert score(3) == [13]


@pytest.mark.parametrize(
    "ending, status", [("sys.exit()", 0), ("sys.exit(3)", 3), ("raise ValueError", 1)]
)
def test_a_child_that_a_reward_forks_ends_as_it_would_in_a_script(judge, ending, status):
    source = f"""
        import os, sys
        def f(n):
            if not (child := os.fork()):
                {ending}
            return [n[0] + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]"""
    assert judge(source, reward_timeout_secs=30)(10, 20) == [10 + status, 20 + status]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_crash_with_a_pool_open_costs_one_call_and_ends_the_pool(judge, tmp_path, method):
    source = f"""
        import multiprocessing, os, pathlib
        def f(n):
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                if n == [0]:
                    pathlib.Path("pid").write_text(str(pool.apply(os.getpid)))
                    os._exit(1)
                return pool.map(abs, n)"""
    score = judge(source, reward_timeout_secs=30)
    assert "crashed" in score(0)[0]  # and did not run into the time limit
    assert score(-1) == [1]
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_helper_does_not_inherit_the_secret(judge):
    assert judge("import os\ndef f(n): return ['TANDEM_TOKEN' in os.environ]")(0) == [0]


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


@pytest.mark.parametrize("arguments", ["n", "n, environments"])
def test_plain_calls_take_turns_on_one_thread(judge, arguments):
    score = judge(f"""
        import sqlite3, time
        databases = []
        def f({arguments}):
            databases.append(sqlite3.connect(":memory:"))
            open("shared", "w").write(str(n[0]))
            time.sleep(0.1)
            return databases[0].execute("select ?", [int(open("shared").read())]).fetchone()""")
    assert score(*range(4)) == list(range(4))


def test_a_database_that_is_opened_on_import_can_be_used(judge):
    score = judge("""
        import sqlite3
        database = sqlite3.connect(":memory:")
        def f(n): return database.execute("select ?", n).fetchone()""")
    assert score(1, 2) == [1, 2]


def test_a_reward_that_needs_the_workers_process_has_a_scripts_main_thread(start, tiny, tmp_path):
    (tmp_path / "r.py").write_text(
        textwrap.dedent("""
        import signal
        def f(environments):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            return [len(environments)]""")
    )
    (tmp_path / "d.json").write_text(json.dumps([{"prompt": "?"}] * 4))
    options = f"--evaluate --model_id {tiny} --dataset d.json --reward r.py:f --output_dir out"
    options += " --temperature 0 --max_response_length 1"
    assert "main thread" not in start("rollout_worker.py", *options.split()).ends()
    assert [episode["reward"] for episode in lines(tmp_path / "out/episodes.jsonl")] == [1] * 4


def test_a_reward_that_hangs_on_a_scripts_main_thread_costs_only_its_row(start, tiny, tmp_path):
    (tmp_path / "r.py").write_text(
        textwrap.dedent("""
        import time
        def f(environments, n):
            time.sleep(999 * (n[0] == 0))
            return [1] * len(n)""")
    )
    (tmp_path / "d.json").write_text(json.dumps([{"prompt": "?", "n": n} for n in range(4)]))
    options = f"--evaluate --model_id {tiny} --dataset d.json --reward r.py:f --output_dir out"
    options += " --temperature 0 --max_response_length 1 --reward_timeout_secs 0.5"
    start("rollout_worker.py", *options.split()).ends(timeout=45)
    assert [e["reward"] for e in lines(tmp_path / "out/episodes.jsonl")] == [None, 1, 1, 1]


def test_a_task_and_a_reward_in_one_installed_module_share_its_globals(tiny, tmp_path, monkeypatch):
    (tmp_path / "a_game.py").write_text(
        "from tandem_rl.tasks import Task\nplayed = []\n"
        "class Game(Task):\n    def reset(self, row):\n"
        "        played.append(row)\n        return super().reset(row)\n"
        "def count(completions): return [len(played)]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert scripted(tiny, ["a"], task="a_game:Game", reward=["a_game:count"])[0].reward == 1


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
    assert judge(source, "reward.py:f", "reward.py:g", task="reward.py:T")(0) == [2]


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
