"""Gold answers that are not plain numbers, such as \\sqrt{3}, are graded by math-verify."""

import functools
import re
from importlib.util import find_spec
from typing import Any

from tandem_rl.addons.user_code.pool import Pool
from tandem_rl.console import UserError
from tandem_rl.rewards.numeric import Answer, gold_text

NEEDS_EXTRA = "needs math-verify: install Tandem's math extra"
# Prose; a spreadsheet's (5), 5-, #DIV/0! and n/a; and numbers as other countries write them.
_NOT_MATH = re.compile(
    r"(?<![\\A-Za-z])(?:[A-Za-z]{4,}(?![A-Za-z(])|or\b)|^\([\d.]+\)$|\d-$|^#"
    r"|^(?i:nan|n/?a|-?inf|\?)$|^-?\d{1,3}(?:[.'\s]\d{3})+(?:[.,]\d+)?$"
)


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


class Grader:
    """For the math task, on an episode's thread."""

    _SPEC = f"{__name__}:same_formula"

    def __init__(self) -> None:
        if not _is_installed():
            raise UserError(f"an answer that is a formula {NEEDS_EXTRA}")
        self._pool = Pool([self._SPEC])
        self.close = self._pool.close

    def grade(self, answer: Answer, gold: Any, seconds: float) -> float:
        text = answer.text
        if answer.marker:
            formula = text.replace("$", "").strip().rstrip(".")
            text = rf"\boxed{{{formula}}}"
        lists = {"prompts": [""], "completions": [text], "answer": [gold]}
        return self._pool.call(self._SPEC, {"lists": lists, "progress": {}}, seconds)["scores"][0]


def same_formula(completions: list[str], answer: list[Any]) -> list[float]:
    """A reward function. math-verify's time limits need a main thread, so it runs in a helper."""
    from math_verify import parse, verify

    (reply,) = completions
    (gold,) = answer
    if not (expected := parse(rf"\boxed{{{gold_text(gold).replace('$', '')}}}")):
        raise UserError(f"math-verify cannot read the answer {gold!r:.200}")
    return [float(verify(expected, parse(reply) or parse(rf"\boxed{{{reply}}}")))]
