"""The built-in answer check, in two stages: find the final answer, and compare it with the gold.

It compares plain numbers and the letters of options. It declines anything else, which the math
task then gives to the symbolic add-on. Nothing is evaluated, so no reply can make it hang.
"""

import re
from fractions import Fraction
from typing import Any, NamedTuple

from tandem_rl.addons.replies import without_thinking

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
# What may stand beside a number, and the words and variables that would change what it means.
_UNIT = r"[kcm]?[mgl]|[shL]|°[CF]?|ft|in|mi|lbs?|oz|mph|min|hrs?|st|nd|rd|th"
_HARMLESS = re.compile(
    rf"(?:(?<=\0)(?!.\b)|(?<= ))(?:{_UNIT})(?:[²³]|/\w+)?(?!\w)"
    r"|(?<![\0\w\\])[A-Za-z][A-Za-z'²³/-]+(?!\0)"
    r"|\b[aAI] (?=[A-Za-z])|\([A-Za-z]{2}[A-Za-z -]+\)|[\u4e00-\u9fff]|[\s\0$€£¥%°.,:。*`\"]"
)
_MEANINGFUL = re.compile(
    r"\b(?:log|ln|sin|cos|tan|sqrt|root|pi|exp|mod|minus|negative|half|squared|cubed|than|not|least|"
    r"most|or|[xyz]{2,3}|abc?|(?:dozen|hundred|thousand|[mb]illion|trillion)s?)\b|[百千万亿负倍]|分之"
    r"|\b(?:over|times|plus|out of|divided by|wait,?) \d",
    re.IGNORECASE,
)
# An answer with one of these names no single value: an inequality, alternatives, two equations.
_HEDGE = re.compile(
    r"[<>≤≥≠±]|[!/]=|\\(?:[lg]eq?(?:slant)?|[lg]t|neq?|not|pm|mp|lor|vee)(?![a-z])|\b(?i:or|not)\b"
    r"|\b([a-z]) ?= ?-?[\d.]++[\s\\]++\1 ?="
    r"|\A\d++ (?!\d{3}\b)\d++\Z"
    r"|=[^=]*?(?:[,;](?!\d{3})|\band\b|\\quad)[^=]*="
)
# In prose, a number between these is part of a formula.
_BEFORE_IN_FORMULA = re.compile(
    r"(?:[\^_][({]?|\\[a-z]+[({]|(?:\\sqrt|√|[≤≥≠]|[<>!]=|\\[lgn]eq?) ?|\}\{)\Z"
)
_AFTER_IN_FORMULA = re.compile(r" ?(?:\\sqrt|\\pi|[π√^])")
# A capital that stands alone, but for the words "A" and "I".
_LETTER = re.compile(
    r"(?<![\w'\\°])(?!A (?!or\b|and\b|is\b)[a-z]|I[ '](?!or\b|is\b)[a-z])([A-Z])(?![\w'])"
)
_ANSWER_IS = r"(?i:\banswer(?: is\b|[\s*]*+:))"
# What introduces an option's letter, when one follows at once.
_BEFORE_LETTER = re.compile(
    rf"(?:{_ANSWER_IS}|\A\s*+Option\b|答案[是为：:])"
    r"[\s*:$(\[]*+(?=[A-Z](?![A-Za-z'])(?<!I)|[A-Za-z][\s).*$]*+\Z)"
)
# After an option's letter: a second option, as opposed to a capital in the first one's text.
_OTHER_LETTER = re.compile(
    r"(?:\b(?:[Oo]r|and|maybe|wait,?) \(?|\n|[.,/] ?(?=.(?:[.,/]|\Z))|(?<!\w)(?=.\)))"
    r"([A-Z])(?![\w']| [a-z])"
)
# In Markdown, #### begins a heading: a line with a word in it, and then more text.
_HEADING = re.compile(r"(?=[^\n]*+\n\s*+\S)(\d+[.):] +|(?!\W*\d)[^\n]*?)(?<![\\\w])[^\W\d]{3}")
# A box just before the last one, as in "x = \boxed{1} or x = \boxed{3}".
_BOX_BESIDE = re.compile(
    r"\\boxed ?\{([^{}]*)\}[\s$]*+(?:,? ?(?:or|and)|,)[\s$]*+(?:[a-z] ?= ?)?\Z"
)


def grade(completion: Any, gold: Any) -> float | None:
    """For tandem_rl.rewards.numeric_answer."""
    reply = completion if isinstance(completion, str) else _last_reply(completion)
    is_right = compare(final_answer(without_thinking(reply or "")), gold)
    return float(bool(is_right)) if is_plain(gold) else None


def _last_reply(messages: list[dict[str, Any]]) -> str:
    replies = [m["content"] for m in messages if m.get("role", "assistant") == "assistant"]
    return replies[-1] if replies else ""


# Finding the answer


class Answer(NamedTuple):
    text: str
    marker: str = ""  # with none, the text is the whole reply


def final_answer(reply: str) -> Answer:
    """What is in the last <answer> tags or box, or else after ####."""
    answer = Answer(reply)
    if "<answer>" in reply:
        answer = Answer(reply.rpartition("<answer>")[2].partition("</answer>")[0], "<answer>")
    if (box := _boxed(answer.text)) is not None:
        beside = _BOX_BESIDE.search(answer.text.rpartition("\\boxed")[0][-200:])
        return Answer(f"{beside[1]}, {box}" if beside and beside[1] != box else box, "box")
    _, marker, rest = answer.text.rstrip("# \n").rpartition("####")
    rest = re.sub(r"(?i)^[\s*]*(answer)?[\s*:]*", "", rest)
    return Answer(rest, marker) if marker and not _HEADING.match(rest) else answer


def _boxed(text: str) -> str | None:
    *before, text = re.split(r"\\(?:boxed|fbox) ?\{", text)
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            text = text[: brace.start()]
            break
    return text if before else None


def gold_text(gold: Any) -> str:
    """A dataset's answer, without any worked solution around it."""
    text = str(gold[0] if isinstance(gold, list) and len(gold) == 1 else gold)
    box = _boxed(text)
    return (text.rpartition("####")[2] if box is None else box).strip()


# Comparing


def is_plain(gold: Any) -> bool:
    return gold_number(gold) is not None or bool(_gold_letter(gold))


def compare(answer: Answer, gold: Any) -> bool | None:
    """None: it takes algebra to tell."""
    if _without_spaces(answer.text) == _without_spaces(gold_text(gold)):
        return True
    if letter := _gold_letter(gold):
        return _letters(answer.text) == {letter}
    if (expected := gold_number(gold)) is None:
        return None
    text = _plain(answer.text).strip()
    if not answer.marker:
        return _last_number(text) == expected
    if answer.marker == "####":  # nothing closes it, so more may follow
        text = text.partition("\n")[0]
        number, _, words = text.partition(" ")
        if _alone(number) is not None and re.match(r"(?!and\b|to\b)[a-z]{2,} [^=]*$", words):
            return not _MEANINGFUL.search(words) and _alone(number) == expected
    if len(text) > 2000 or _HEDGE.search(text):
        return False
    if (found := _alone(text.rpartition("=")[2])) is not None:
        return found == expected
    has_words = re.search(r"(?<![\\A-Za-z])[A-Za-z]", text.rpartition("=")[2])
    return False if has_words or not text else None


def _without_spaces(text: str) -> str:
    """But for those that part two numbers: 1 1/2 is not 11/2, though 1 000 is 1000."""
    return re.sub(r"(?<!\d) | (?!\d)| (?=\d{3}\b)", "", " ".join(text.split()))


def gold_number(gold: Any) -> Fraction | int | None:
    """None unless it leaves no doubt about which number is meant."""
    if (text := gold_text(gold)).isdecimal() and len(text) < 400:
        return int(text)
    return _alone(re.sub(r"^\$?[A-Za-z] ?=", "", text))


def _gold_letter(gold: Any) -> str:
    found = re.fullmatch(r"[\s(]*([A-Z])[\s).]*", _plain(gold_text(gold)[:40]))
    return found[1] if found else ""


def _letters(text: str) -> set[str]:
    """The options that it names, after its last "answer is" if it has one."""
    *before, text = _BEFORE_LETTER.split(_plain(text))
    text = text.strip(" \n:*$([")
    if before:  # a new paragraph may go on to discuss the other options
        text = text.partition("\n\n")[0]
    if re.fullmatch(r"[a-z][\s).*$]*", text):
        return {text[0].upper()}
    if before or re.match(r"[A-Z][*$]*[).:\n]", text):  # its text, or a reason, may follow
        return {text[0], *_OTHER_LETTER.findall(text)}
    text = re.split(_ANSWER_IS, text)[-1]  # as in "Answer: I think B"
    return set() if re.search(r"(?:\bnot|n't) \(?[A-Z]\b", text) else set(_LETTER.findall(text))


def _last_number(text: str) -> Fraction | None:
    if not (found := list(_NUMBER.finditer(text))):
        return None
    start, end = found[-1].span()
    before = text[max(start - 20, 0) : start]
    if _BEFORE_IN_FORMULA.search(before) or _AFTER_IN_FORMULA.match(text, end):
        return None
    return _value(found[-1])


def _plain(text: str) -> str:
    """Spells LaTeX's ways of writing a number as _NUMBER expects."""

    def fraction(found: re.Match[str]) -> str:
        whole = int(found[1] or 0)
        top = int(found[2] or found[3])
        bottom = int(found[4] or found[5])
        is_mixed = 0 < top < bottom or not found[1]
        return f"{whole * bottom + top}/{bottom} " if is_mixed else f"{whole} * {top}/{bottom} "

    text = re.sub("[\u2212\u2013]", "-", text).replace("__", "**")
    text = re.sub("[\uff0d-\uff19]", lambda wide: chr(ord(wide[0]) - 0xFEE0), text)  # full-width
    text = re.sub(r"(?<=\d)\uff0c(?=\d{3})", ",", text)
    text = re.sub(r"\{,\}|,\\!|(?<=\d)(?:\\,|[\xa0\u202f])(?=\d{3})", ",", text)
    text = re.sub(
        r"\\(?:text(?:bf|it)?|math(?:rm|bf)|mbox|boldsymbol|underline) ?\{([^{}]*)\}", r" \1", text
    )
    text = re.sub(r"\^ ?\{?\\circ\}?|\\(?:[ ,;!]|(?=[$%]))|\\[()\[\]]", " ", text)
    text = re.sub(r"(?<=[A-Za-z])\^(?:[23]|\{[23]\})", "", text)  # the 2 of m^2 is not an answer
    text = re.sub(r"(?<=\d) (\d{1,9})/(\d{1,9})(?!\.?\d|/)", r" \\frac{\1}{\2}", text)  # 1 1/2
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
