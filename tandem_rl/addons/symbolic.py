"""Gold answers that are not plain numbers, such as \\sqrt{3}, are graded by math-verify."""

import functools
import operator
import re
from importlib.util import find_spec
from typing import Any

from tandem_rl.addons.grader import Answer, gold_text, is_plain
from tandem_rl.addons.helpers import Helpers
from tandem_rl.console import UserError

NEEDS_EXTRA = "needs math-verify: install Tandem's math extra"
# Prose; a spreadsheet's (5), 5-, #DIV/0! and n/a; and numbers as other countries write them.
_NOT_MATH = re.compile(
    r"(?<![\\A-Za-z])(?:[A-Za-z]{4,}(?![A-Za-z(])|or\b)|^\([\d.]+\)$|\d-$|^#"
    r"|^(?i:nan|n/?a|-?inf|\?)$|^-?\d{1,3}(?:[.'\s]\d{3})+(?:[.,]\d+)?$"
)
_helper = Helpers(1)  # it starts when it is first needed, and ends with this process


@functools.cache
def _is_installed() -> bool:
    return bool(find_spec("math_verify"))


def why_ungradable(gold: Any) -> str:
    """Of a gold that is not plain; empty if it can be graded. It is quick, and parses nothing."""
    if not (text := gold_text(gold)):
        return "is empty"
    bare = re.sub(r"\\(?:text\w*|mathrm|mbox|begin|end|operatorname) ?\{[^{}]*\}", "", text)
    is_scalar = not isinstance(gold, dict | list) or (isinstance(gold, list) and len(gold) == 1)
    if not is_scalar or len(text) > 1000 or _NOT_MATH.search(bare):
        return f"{text[-60:]!r} is not one number or formula"
    return "" if _is_installed() else f"{text[-60:]!r} {NEEDS_EXTRA}"


def grade(answer: Answer, gold: Any, seconds: float) -> float:
    """Without math-verify, a formula is never taken for a gold that is a plain number."""
    if not _is_installed():
        if is_plain(gold):
            return 0.0
        raise UserError(f"an answer that is a formula {NEEDS_EXTRA}")
    text = answer.text
    if answer.marker:
        formula = text.replace("$", "").strip().rstrip(".")
        text = rf"\boxed{{{formula}}}"
    work = operator.methodcaller("__call__", text, gold)
    return _helper.call(f"{__name__}:same_formula", seconds, work)


def same_formula(reply: str, gold: Any) -> float:
    """math-verify's time limits need a main thread, so this runs in a helper."""
    from math_verify import parse, verify

    if not (expected := parse(rf"\boxed{{{gold_text(gold).replace('$', '')}}}")):
        raise UserError(f"math-verify cannot read the answer {gold!r:.200}")
    return float(verify(expected, parse(reply) or parse(rf"\boxed{{{reply}}}")))
