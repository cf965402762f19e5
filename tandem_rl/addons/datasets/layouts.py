"""Puts the whole problem in the prompt: its story or its input, and its options with letters."""

import re
import string
from typing import Any

from tandem_rl.addons.datasets import columns
from tandem_rl.console import Warnings
from tandem_rl.tasks.problems import Row

_BEFORE = "body context passage story article paragraph".split()
_AFTER = ["input"]  # as in Alpaca
_LISTED = "choices options answerchoices endings".split()
# A column for each option: A, B, ...; option_a, ...; option1, ...; opa, ...
_ONE_OPTION = re.compile(r"(?:option|choice)[a-j\d]|(?:op|answer)?[a-j]")
_LETTERS = string.ascii_uppercase

Options = dict[str, Any]  # the dataset's own labels, or else letters, and their texts


def add_story(row: Row, used: list[str], warnings: Warnings) -> None:
    """`used` lists the columns that the prompt is from."""
    for column in list(row):
        name = columns.plain(column)
        text = row[column]
        if name not in _BEFORE + _AFTER or not text:
            continue
        if isinstance(text, list) and all(isinstance(sentence, str) for sentence in text):
            text = " ".join(text)
        prompt = row.get("prompt") or ""
        if not (isinstance(text, str) and isinstance(prompt, str)):
            # A structure may hold more than the story: PubMedQA's context has the answer too.
            if name in _BEFORE:
                warnings.once(
                    f"the column {column!r} is not added to the prompt, since the two are not both "
                    "plain text. If the model needs it, build the prompt with --prompt_template"
                )
            continue
        is_shown = text.strip() in prompt if name in _BEFORE else text.strip() in ("", prompt)
        if not is_shown:
            parts = [text, prompt] if name in _BEFORE else [prompt, text]
            row["prompt"] = "\n\n".join(filter(None, parts))
            used.append(column)


def options_of(row: Row, used: list[str]) -> Options:
    listed = [c for c in row if columns.plain(c) in _LISTED and row[c] not in (None, "")]
    if not listed:
        return _options_in_columns(row, used)
    given = columns.structured(row[listed[0]])
    if isinstance(given, dict) and "text" not in given and any(len(key) > 2 for key in given):
        return {}  # settings, rather than labelled options
    used.append(listed[0])
    if isinstance(given, str) and re.match(r"\W*A\W", given):  # they have their letters already
        given = re.split(r"(?:^|\s)\(?[A-J][).:]\s*", given)[1:] or given
    if isinstance(given, list) and all(isinstance(x, dict) and "text" in x for x in given):
        given = {
            x.get("label", letter): x["text"] for letter, x in zip(_LETTERS, given, strict=False)
        }
    elif isinstance(given, dict) and "text" in given:  # as in ARC
        given = dict(zip(given.get("label") or _LETTERS, given["text"], strict=False))
    elif isinstance(given, list) and len(given) <= len(_LETTERS):
        pairs = zip(_LETTERS, given, strict=False)
        given = {letter: _without_letter(letter, option) for letter, option in pairs}
    if not isinstance(given, dict) or len(given) == 1 or len(given) > len(_LETTERS):
        raise ValueError(
            f"the options in {used[-1]!r} are not a list; show them with --prompt_template"
        )
    return {str(label): option for label, option in given.items() if option is not None}


def _without_letter(letter: str, option: Any) -> Any:
    is_text = isinstance(option, str)
    return re.sub(rf"^\(?{letter}(\)|[.:] )\s*", "", option) if is_text else option


def _options_in_columns(row: Row, used: list[str]) -> Options:
    found = sorted((c for c in row if _ONE_OPTION.fullmatch(columns.plain(c))), key=columns.plain)
    labels = {columns.plain(column)[-1].upper(): column for column in found}
    # Columns that are called just A, B and C may as well be a sum's terms.
    are_bare = all(len(column) == 1 for column in found)
    if are_bare and str(row.get("answer")).strip().upper() not in labels:
        return {}
    if not "".join(labels).startswith(("ABC", "012", "12")):
        return {}
    used.extend(found)
    return {label: row[c] for label, c in labels.items() if row[c] not in (None, "")}


def _readings(options: Options, answer: Any) -> dict[str, int]:
    """Each way in which the answer names one of the options, and that option's place."""
    text = str(answer).strip()
    mark = text.upper().removesuffix(".0")
    count = len(options)
    ways = {
        "label": ([label.upper() for label in options], mark),
        "letter": (list(_LETTERS[:count]), mark),
        "index from 0": ([str(i) for i in range(count)], mark),
        "text": ([str(option).strip() for option in options.values()], text),
        "index from 1": ([str(i + 1) for i in range(count)], mark),
    }
    return {way: names.index(name) for way, (names, name) in ways.items() if name in names}


def make_answers_letters(rows: list[Row], options: list[Options]) -> None:
    """One reading of the answers must fit every row, since an index can look like an option."""
    readings = [_readings(each, row.get("answer")) for row, each in zip(rows, options, strict=True)]
    named = [each for each in readings if each]
    ways = [way for way in (named[0] if named else ()) if all(way in each for each in named)]
    answers_are_numbers = all(type(row.get("answer")) is int for row in rows)
    options_are_texts = all(isinstance(x, str) for each in options for x in each.values())
    is_index_in_doubt = (
        {"index from 0", "text"} <= {*ways}
        and ways[0] == "index from 0"
        and any(each["index from 0"] != each["text"] for each in named)
        and not (answers_are_numbers and options_are_texts)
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


def show_options(row: Row, options: Options, asks_for_letter: bool) -> None:
    """Adds them to the prompt, or to its last question, unless it lists them already."""
    if isinstance(row["prompt"], str):
        holder, key = row, "prompt"
    else:
        row["prompt"] = [dict(message) for message in row["prompt"]]
        questions = [message for message in row["prompt"] if message["role"] == "user"]
        holder, key = (questions or row["prompt"])[-1], "content"
    prompt = holder[key]
    texts = [str(option).strip() for option in options.values()]
    has_letters = all(re.search(rf"\b{letter}[).:]", prompt) for letter in "AB")
    if not texts or (has_letters and all(text in prompt for text in texts)):
        return
    lines = [f"{letter}. {text}" for letter, text in zip(_LETTERS, texts, strict=False)]
    if asks_for_letter:
        lines.append("Answer with the letter of the right option.")
    holder[key] = "\n".join([prompt, *lines])
