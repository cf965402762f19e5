"""The built-in answer check: does a reply end on the right number?"""

import re
from fractions import Fraction
from typing import Any

from tandem_rl.model.chat import without_thinking

# Nothing is evaluated and nothing backtracks far, so no reply can make the check hang.
_NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<minus>-)[$€£]?)?"  # in 5-3 the hyphen is no sign
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?"
    r"(?: ?/ ?(?P<denominator>\d+)(?!\.?\d))?"
)


def numeric_answer(completions: list[Any], answer: list[Any], **columns: Any) -> list[float | None]:
    """1 where a completion's final number equals its answer, else 0. None without a gold number.

    The final number is in the last \\boxed{}, else after ####, else the last one written.
    Thinking is ignored. A completion is text, or a list of messages ending with the reply.
    """
    scores: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        reply = completion if isinstance(completion, str) else last_reply(completion)
        try:
            expected = gold_number(gold)
        except ValueError:
            scores.append(None)
            continue
        scores.append(float(_final_number(without_thinking(reply or ""), last=True) == expected))
    return scores


def gold_number(gold: Any) -> Fraction | int:
    """A dataset's answer. Unlike a reply, it must leave no doubt about which number is meant."""
    text = str(gold)
    if text.isdecimal():
        return int(text)
    doubtful = re.fullmatch(r"\([^a-z]*\)|.*\d-|#[A-Z].*", text.strip())  # (5), 5- and #DIV/0!
    if doubtful or (value := _final_number(text, last=False)) is None:
        raise ValueError(
            f"the answer {text[-60:]!r} is not one plain number; put one after ####, "
            "or give a --reward"
        )
    return value


def _final_number(text: str, last: bool) -> Fraction | None:
    """Without a box or ####, takes the `last` number, or else only a number that stands alone."""
    text = re.sub("[\u2212\u2013]", "-", text).replace("\\$", "$")
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"\{,\}|,\\!|(?<=\d)(?:\\,|[\xa0\u202f])(?=\d{3})", ",", text)
    if "\\boxed{" in text:
        text, depth = text.rpartition("\\boxed{")[2], 1
        for brace in re.finditer("[{}]", text):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                text = text[: brace.start()]
                break
        text, last = text.rpartition("=")[2], False
    elif "####" in text and (first := _NUMBER.search(text.rpartition("####")[2])):
        return _value(first)
    found = list(_NUMBER.finditer(text))
    alone = len(found) == 1 and not re.search(r"\\sqrt|\\pi|[√π]", text)
    return _value(found[-1]) if found and (last or alone) else None


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > 400 or not (denominator := int(number["denominator"] or 1)):
        return None
    value = Fraction(f"{number['digits'].replace(',', '')}e{number['exponent'] or 0}") / denominator
    return -value if number["minus"] else value


def last_reply(messages: list[dict[str, Any]]) -> str:
    replies = [m["content"] for m in messages if m.get("role", "assistant") == "assistant"]
    return replies[-1] if replies else ""
