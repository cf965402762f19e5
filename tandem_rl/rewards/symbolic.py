"""Gold answers that are not plain numbers, such as \\sqrt{3}, are graded by math-verify."""

import functools
import re
from importlib.util import find_spec
from typing import Any

from tandem_rl.console import UserError
from tandem_rl.model.chat import without_thinking
from tandem_rl.rewards.numeric import boxed, gold_number, gold_text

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
    """Empty if the built-in check can grade it. This is quick, since it parses no formula."""
    if gold_number(gold) is not None:
        return ""
    if gold is None or not (text := gold_text(gold)):
        return "is empty"
    bare = re.sub(r"\\(?:text\w*|mathrm|mbox|begin|end|operatorname) ?\{[^{}]*\}", "", text)
    is_scalar = not isinstance(gold, dict | list) or (isinstance(gold, list) and len(gold) == 1)
    if not is_scalar or len(text) > 1000 or _NOT_MATH.search(bare):
        return f"{text[-60:]!r} is not one number or formula"
    return "" if _is_installed() else f"{text[-60:]!r} {NEEDS_EXTRA}"


def same_formula(completions: list[str], answer: list[Any]) -> list[float]:
    """A reward function. math-verify's time limits need a main thread, so it runs in a helper."""
    if not _is_installed():
        raise UserError(f"the answer {answer[0]!r:.60} {NEEDS_EXTRA}")
    from math_verify import parse, verify

    def same(reply: str, gold: Any) -> bool:
        if not (expected := parse(rf"\boxed{{{gold_text(gold).replace('$', '')}}}")):
            raise UserError(f"math-verify cannot read the answer {gold!r:.200}")
        reply = without_thinking(reply).rpartition("<answer>")[2].partition("</answer>")[0]
        found = parse(reply if (box := boxed(reply)) is None else rf"\boxed{{{box}}}")
        return verify(expected, found or parse(rf"\boxed{{{reply}}}"))

    return [float(same(*pair)) for pair in zip(completions, answer, strict=True)]
