"""Puts the whole problem in the prompt: its story or its input, and its options with letters."""

import re
import string
from typing import Any

from tandem_rl.addons.datasets import columns
from tandem_rl.tasks.problems import Row

_BEFORE = "body context passage story article paragraph".split()
_AFTER = ["input"]  # as in Alpaca
_LISTED = "choices options answerchoices endings".split()
# A column for each option: A, B, ...; option_a, ...; option1, ...; opa, ...
_ONE_OPTION = re.compile(r"(?:option|choice|op|answer)([a-j\d])|([a-j])")
_LETTERS = string.ascii_uppercase

Options = dict[str, str]  # the dataset's own labels, or else letters, and their texts


def add_story(row: Row, used: list[str]) -> None:
    """`used` lists the columns that the prompt is from."""
    for column in list(row):
        name = columns.plain(column)
        if name in _BEFORE + _AFTER:
            text = row[column]
            if isinstance(text, list) and all(isinstance(sentence, str) for sentence in text):
                text = " ".join(text)
            prompt = row.get("prompt") or ""
            if (
                isinstance(text, str)
                and isinstance(prompt, str)
                and text.strip() not in ("", prompt)
            ):
                if name in _BEFORE and text.strip() in prompt:
                    continue
                parts = [text, prompt] if name in _BEFORE else [prompt, text]
                row["prompt"] = "\n\n".join(filter(None, parts))
                used.append(column)


def options_of(row: Row, used: list[str]) -> Options:
    listed = [c for c in row if columns.plain(c) in _LISTED and row[c] not in (None, "")]
    apart = sorted((c for c in row if _ONE_OPTION.fullmatch(columns.plain(c))), key=columns.plain)
    marks = "".join(columns.plain(column)[-1] for column in apart)
    if listed:
        given = columns.structured(row[listed[0]])
        used.append(listed[0])
        if isinstance(given, str) and re.match(r"\W*A\W", given):  # they have their letters already
            given = re.split(r"(?:^|\s)\(?[A-J][).:]\s*", given)[1:] or given
    elif marks.startswith(("abc", "012", "12")) and any(len(c) > 1 or c.isupper() for c in apart):
        given = [row[column] for column in apart if row[column] not in (None, "")]
        used.extend(apart)
    else:
        return {}
    if isinstance(given, list) and all(isinstance(x, dict) and "text" in x for x in given):
        given = {
            x.get("label", letter): x["text"] for letter, x in zip(_LETTERS, given, strict=False)
        }
    elif isinstance(given, dict) and "text" in given:  # as in ARC
        given = dict(zip(given.get("label") or _LETTERS, given["text"], strict=False))
    elif isinstance(given, list) and len(given) <= len(_LETTERS):
        pairs = zip(_LETTERS, map(str, given), strict=False)
        given = {letter: re.sub(rf"^\(?{letter}(\)|[.:] )\s*", "", text) for letter, text in pairs}
    if not isinstance(given, dict) or len(given) > len(_LETTERS):
        raise ValueError(
            f"the options in {used[-1]!r} are not a list; show them with --prompt_template"
        )
    return {str(label): str(text) for label, text in given.items() if text is not None}


def _readings(options: Options, answer: Any) -> dict[str, int]:
    """Each way in which the answer names one of the options, and that option's place."""
    text = str(answer).strip()
    count = len(options)
    ways = {
        "label": list(options),
        "letter": list(_LETTERS[:count]),
        "index from 0": [str(i) for i in range(count)],
        "text": [option.strip() for option in options.values()],
        "index from 1": [str(i + 1) for i in range(count)],
    }
    return {way: names.index(text) for way, names in ways.items() if text in names}


def add_options(rows: list[Row], options: list[Options]) -> None:
    """Shows each row's options by letter, and makes its answer a letter.

    One reading of the answers must fit every row, since an index can look like an option's text.
    """
    readings = [_readings(each, row.get("answer")) for row, each in zip(rows, options, strict=True)]
    named = [each for each in readings if each]
    ways = [way for way in (named[0] if named else ()) if all(way in each for each in named)]
    is_index_in_doubt = (
        {"index from 0", "text"} <= {*ways}
        and ways[0] == "index from 0"
        and any(each["index from 0"] != each["text"] for each in named)
        and not all(type(row.get("answer")) is int for row in rows)
    )
    if is_index_in_doubt or any(len({*each.values()}) > 1 for each in named if not ways):
        raise ValueError(
            "the answers could be the options' numbers or their texts. Give --answer_column a "
            "column of letters, or build the prompt with --prompt_template"
        )
    for row, each, reading in zip(rows, options, readings, strict=True):
        if reading:
            row["answer"] = _LETTERS[reading[ways[0] if ways else next(iter(reading))]]
        elif each and str(row.get("answer")).lstrip("-").isdecimal():  # an index of none of them
            row["answer"] = None
        prompt = row["prompt"]
        if (
            each
            and isinstance(prompt, str)
            and not re.search(r"(?s)\bA[).:] .*\bB[).:] ", prompt[:10_000])
        ):
            lines = (
                f"{letter}. {text}" for letter, text in zip(_LETTERS, each.values(), strict=False)
            )
            row["prompt"] = "\n".join(
                [prompt, *lines, "Answer with the letter of the right option."]
            )
