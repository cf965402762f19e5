"""Small images laid out as SWE-bench's, SWE-smith's and R2E-Gym's are, and a row for each.

They are made of this machine's programs. The repository has a src/ layout and a built file.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

PROGRAMS = "bash sh cat cp dirname env find git grep ln ls mkdir rm sed tee touch".split()
CONDA = "opt/miniconda3/envs/testbed"
BROKEN = "from stats._built import TWO\n\ndef median(v):\n    return sorted(v)[len(v) // TWO]\n"
BUG, CURE = "sorted(v)[len(v) // TWO]", "(sorted(v)[len(v) // 2] + sorted(v)[~(len(v) // 2)]) / 2"
OLD_TESTS = """import pytest
from stats import median
@pytest.mark.parametrize("name", ["two words"])
def test_odd(name): assert median([3, 1, 2]) == 2
@pytest.mark.xfail
def test_known(): assert median([]) is None
"""
NEW_TESTS = "from stats import median\ndef test_secret(): assert median([1, 2, 3, 4]) == 2.5\n"
FAILING, PASSING = "tests/test_new.py::test_secret", ["test_odd[two", "test_known"]
STATEMENT = "The median of an even count is wrong."
GIT = "git -c user.name=t -c user.email=t@t"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755 if text.startswith("#!") else 0o644)


def shell(folder, script):
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, text=True)


def system(root):
    """Programs, Python, and the libraries that they load."""
    library, python = Path(sysconfig.get_path("stdlib")), Path(sys.executable).resolve()
    left_out = shutil.ignore_patterns("test", "site-packages", "idlelib", "config-*", "*.opt-*")
    shutil.copytree(library, root / str(library)[1:], ignore=left_out)
    files = {f"/usr/bin/{name}": shutil.which(name) for name in PROGRAMS} | {str(python): python}
    loading = [*files.values(), *library.glob("lib-dynload/*.so")]
    found = subprocess.run(["ldd", *loading], capture_output=True, text=True).stdout.split()
    files |= {word: word for word in found if word[0] == "/" and word[-1] != ":"}
    for inside, source in files.items():
        (root / inside[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / inside[1:])
    (root / "bin").symlink_to("usr/bin")
    write(root, {"etc/hosts": "", "etc/passwd": "root:x:0:0::/root:/bin/bash\n"})
    return root


def environment(root, inside):
    """A virtual environment with pytest, in which the repository is installed as editable."""
    folder, python = root / inside, Path(sys.executable).resolve()
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    write(packages, {"stats.pth": "/testbed/src\n", "only_in_image.py": ""})
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        shutil.copytree(Path(importlib.util.find_spec(name).origin).parent, packages / name)
    write(packages, {"pluggy-1.dist-info/METADATA": "Name: pluggy\nVersion: 1\n"})
    shutil.copy(importlib.util.find_spec("py").origin, packages)
    runner = f"#!/{inside}/bin/python\nimport pytest\nraise SystemExit(pytest.main())\n"
    write(folder, {"pyvenv.cfg": f"home = {python.parent}\n", "bin/pytest": runner})
    (folder / "bin/python").symlink_to(python)


def image(base, root, inside):
    """Its history has the broken code, and then the cure and its test. Returns those commits."""
    shutil.copytree(base, root, symlinks=True, copy_function=os.link)
    repo = root / "testbed"
    write(repo, {"src/stats/__init__.py": BROKEN, "tests/test_old.py": OLD_TESTS})
    write(repo, {"src/stats/_built.py": "TWO = 2\n", ".gitignore": "_built.py\n.venv\n"})
    shell(repo, f"git init -q; git add .; {GIT} commit -qm broken")
    write(
        repo, {"src/stats/__init__.py": BROKEN.replace(BUG, CURE), "tests/test_new.py": NEW_TESTS}
    )
    shell(repo, f"git add .; {GIT} commit -qm 'the cure'")
    environment(root, inside)
    if inside == CONDA:
        activate = f'conda() {{ export PATH="/{CONDA}/bin:$PATH"; }}\n'
        write(root, {"opt/miniconda3/bin/activate": activate})
    return repo, *shell(repo, "git rev-parse HEAD~ HEAD").split()


def swe_bench(base, root):
    repo, broken, cured = image(base, root, CONDA)
    patch, tests = (shell(repo, f"git diff {broken} {cured} -- {x}") for x in ("src", "tests"))
    shell(repo, f"git checkout -q {broken}")
    script = f"""#!/bin/bash
set -uxo pipefail
source /opt/miniconda3/bin/activate
conda activate testbed
cd /testbed
git status
touch /etc/locale.gen || true
git checkout {broken} tests/test_old.py
git apply -v - <<'EOF_114329324912'
{tests}
EOF_114329324912
: '>>>>> Start Test Output'
pytest -rA tests/test_old.py tests/test_new.py
: '>>>>> End Test Output'
git checkout {broken} tests/test_old.py
"""
    row = {"repo": "acme/stats", "instance_id": "acme__stats-7", "base_commit": broken}
    row |= {"patch": patch, "test_patch": tests, "problem_statement": STATEMENT, "version": "1.0"}
    row |= {"hints_text": f"Try {CURE}", "environment_setup_commit": broken}
    row |= {"FAIL_TO_PASS": json.dumps([FAILING])}
    row |= {"PASS_TO_PASS": json.dumps([f"tests/test_old.py::{test}" for test in PASSING])}
    row |= {"image": "swebench/sweb.eval.x86_64.acme_1776_stats-7:latest", "eval_script": script}
    return row | {"log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}


def swe_smith(base, root):
    repo, broken, cured = image(base, root, CONDA)
    shell(repo, f"{sys.executable} -m compileall -q src")  # which holds the cure
    return {
        "instance_id": "acme__stats.1fd52536.func_basic__x1",
        "repo": "swesmith/acme__stats.1fd52536",
        "patch": shell(repo, f"git diff {cured} {broken} -- src"),
        "FAIL_TO_PASS": [FAILING],
        "PASS_TO_PASS": [f"tests/test_old.py::{test}" for test in PASSING],
        "image_name": "jyangballin/swesmith.x86_64.acme_1776_stats.1fd52536",
        "problem_statement": STATEMENT,
    }


def r2e_gym(base, root):
    repo, broken, cured = image(base, root, "testbed/.venv")
    shell(repo, f"git checkout -q {broken}")
    tests = f"{OLD_TESTS}{NEW_TESTS}class TestMore:\n    def test_never(self): assert 0\n"
    expected = {"test_odd[two words]": "PASSED", "\x1b[1mtest_secret\x1b[0m": "PASSED"}
    expected |= {"TestMore.test_never": "FAILED"}
    write(root, {"r2e_tests/__init__.py": "", "r2e_tests/test_1.py": tests})
    write(repo, {"run_tests.sh": ".venv/bin/python -W ignore -m pytest -rA r2e_tests"})
    write(repo, {"parsed_commit.json": CURE, "expected_test_output.json": json.dumps(expected)})
    return {
        "repo_name": "stats",
        "docker_image": f"namanjain12/stats_final:{cured}",
        "commit_hash": cured,
        "parsed_commit_content": json.dumps({"new": CURE}),
        "execution_result_content": json.dumps({"tests": tests}),
        "prompt": f"Write an issue for this commit: {CURE}",
        "problem_statement": f"Having seen {CURE}, I write:\n[ISSUE]\n{STATEMENT}\n[/ISSUE]",
        "expected_output_json": json.dumps(expected),
    }
