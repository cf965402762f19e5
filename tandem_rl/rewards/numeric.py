"""The built-in answer check: does a reply end on the right number?

It knows plain numbers only. It declines any other gold answer, and leaves that to symbolic.py.
"""

import re
from fractions import Fraction
from typing import Any

from tandem_rl.model.chat import without_thinking

# Nothing is evaluated and nothing backtracks far, so no reply can make the check hang.
_NUMBER = re.compile(
    r"(?:(?<![A-Za-z\d_)])(?P<minus>-)[$€£]?)?"  # in 5-3 the hyphen is no sign
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?"
    r"(?: ?/ ?(?P<denominator>\d+)(?!\.?\d))?"
)
_FRACTION = re.compile(
    r"(?:(?<![\d.,])(\d{1,9}) ?)?\\[dt]?frac"
    r" ?(?:\{ ?(-?\d{1,99}) ?\}|(\d)) ?(?:\{ ?(\d{1,99}) ?\}|(\d))"
)
# What may stand beside a number, and the words that would change what it means.
_UNIT = r"[kcm]?[mgl]|[shL]|°[CF]?|ft|in|mi|lbs?|oz|mph|min|hrs?|st|nd|rd|th"
_HARMLESS = re.compile(
    rf"(?:(?<=\0)(?!.\b)|(?<= ))(?:{_UNIT})(?:[²³]|/\w+)?(?!\w)"
    r"|(?<![\0\w\\])[A-Za-z][A-Za-z'²³/-]+(?!\0)"
    r"|\b[aAI] (?=[A-Za-z])|\([A-Za-z]{2}[A-Za-z -]+\)|[\u4e00-\u9fff]|\*\*|[\s\0$€£¥%°.,:。]"
)
_MEANINGFUL = re.compile(
    r"\b(?:log|ln|sin|cos|tan|sqrt|root|pi|exp|mod|minus|negative|half|dozen|hundred|thousand|"
    r"[mb]illion|trillion|squared|cubed|than|not|least|most|or)\b|[百千万亿负倍]|分之",
    re.IGNORECASE,
)


def numeric_answer(completions: list[Any], answer: list[Any], **columns: Any) -> list[float | None]:
    """1 where a completion's final number equals its answer, else 0. None without a gold number.

    The final number is in the last <answer> tags or \\boxed{}, else after ####, else the last one
    written. Thinking is ignored. A completion is text, or a list of messages ending with the reply.
    """
    scores: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        reply = completion if isinstance(completion, str) else last_reply(completion)
        expected = gold_number(gold)
        found = _final_number(without_thinking(reply or ""))
        scores.append(None if expected is None else float(found == expected))
    return scores


def gold_text(gold: Any) -> str:
    """A dataset's answer, without any worked solution around it."""
    text = str(gold[0] if isinstance(gold, list) and len(gold) == 1 else gold)
    return (text.rpartition("####")[2] if (box := boxed(text)) is None else box).strip()


def gold_number(gold: Any) -> Fraction | int | None:
    """None unless it leaves no doubt about which number is meant."""
    if (text := gold_text(gold)).isdecimal() and len(text) < 400:
        return int(text)
    return _alone(re.sub(r"^\$?[A-Za-z] ?=", "", text))


def boxed(text: str) -> str | None:
    """What is in the last box."""
    *before, text = re.split(r"\\(?:boxed|fbox) ?\{", text)
    depth = 1
    for brace in re.finditer("[{}]", text):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            text = text[: brace.start()]
            break
    return text if before else None


def _final_number(reply: str) -> Fraction | None:
    if "<answer>" in reply:
        reply = reply.rpartition("<answer>")[2].partition("</answer>")[0]
    if (box := boxed(reply)) is not None:
        return _alone(box.rpartition("=")[2])
    _, marker, rest = (reply := _plain(reply)).rpartition("####")
    first = marker and _NUMBER.match(rest := re.sub(r"(?i)^[\s*]*(answer)?[\s*:$€£]*", "", rest))
    if first and not re.match(r"[.):] +\S", rest[first.end() :]):  # or it is a heading
        return _value(first)
    found = list(_NUMBER.finditer(reply))
    return _value(found[-1]) if found else None


def _plain(text: str) -> str:
    """Spells LaTeX's ways of writing a number as _NUMBER expects."""

    def fraction(found: re.Match[str]) -> str:
        whole, top, bottom = (
            int(found[1] or 0),
            int(found[2] or found[3]),
            int(found[4] or found[5]),
        )
        is_mixed = 0 < top < bottom or not found[1]
        return f"{whole * bottom + top}/{bottom} " if is_mixed else f"{whole} * {top}/{bottom} "

    text = re.sub("[\u2212\u2013]", "-", text)
    text = re.sub("[\uff0d-\uff19]", lambda wide: chr(ord(wide[0]) - 0xFEE0), text)  # full-width
    text = re.sub(r"(?<=\d)\uff0c(?=\d{3})", ",", text)
    text = re.sub(r"\{,\}|,\\!|(?<=\d)(?:\\,|[\xa0\u202f])(?=\d{3})", ",", text)
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}", r" \1", text)
    text = re.sub(r"\^ ?\{?\\circ\}?|\\(?:[ ,;!]|(?=[$%]))|\\[()\[\]]", " ", text)
    text = re.sub(r"(?<=[A-Za-z])\^(?:[23]|\{[23]\})", "", text)  # the 2 of m^2 is not an answer
    return _FRACTION.sub(fraction, re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text))


def _alone(text: str) -> Fraction | None:
    """The one number in the text, if nothing else there bears on its value."""
    if len(text) > 2000:
        return None
    text = re.sub(r"^[\s$]*- *(?:\(([\d/. ]+)\))?", r"-\1", _plain(text))
    if len(found := list(_NUMBER.finditer(text))) != 1 or _MEANINGFUL.search(text):
        return None
    return None if _HARMLESS.sub("", _NUMBER.sub("\0", text)) else _value(found[0])


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > 400 or not (denominator := int(number["denominator"] or 1)):
        return None
    value = Fraction(f"{number['digits'].replace(',', '')}e{number['exponent'] or 0}") / denominator
    return -value if number["minus"] else value


def last_reply(messages: list[dict[str, Any]]) -> str:
    replies = [m["content"] for m in messages if m.get("role", "assistant") == "assistant"]
    return replies[-1] if replies else ""
