"""The workloads' rewards. Tandem and TRL both call these very functions."""

import re
import zlib
from typing import Any


def last_number(completions: list[str], answer: list[str], **columns: Any) -> list[float]:
    found = [re.findall(r"-?\d+(?:\.\d+)?", text) for text in completions]
    return [
        float(bool(numbers) and float(numbers[-1]) == float(gold))
        for numbers, gold in zip(found, answer, strict=True)
    ]


def exact(completions: list[str], answer: list[str], **columns: Any) -> list[float]:
    """The rule of Tandem's exact task, for TRL."""
    return [float(text.strip() == gold) for text, gold in zip(completions, answer, strict=True)]


def checksum(completions: list[str], **columns: Any) -> list[float]:
    """Arbitrary, so that no group ties and none can be skipped."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def token_checksum(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """The same, for a random model, most of whose tokens have no text."""
    return checksum([str(ids) for ids in completion_ids])


def digits(completions: list[str], **columns: Any) -> list[float]:
    """Easy enough for a tiny random model to learn in seconds."""
    return [sum(character.isdigit() for character in text) / 6 for text in completions]
