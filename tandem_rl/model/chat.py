"""Messages to tokens, by the checkpoint's own chat template and tokenizer.

Only the template may write control tokens. If a message's text happens to spell one, such as
`<|im_end|>` in a tool's output, it is tokenized as the ordinary characters that it is.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from tandem_rl.console import UserError
from tandem_rl.model.pretrained import read_json

Messages = list[dict[str, Any]]
_BREAK = "\ufdd0"  # a Unicode noncharacter; put inside a control token's spelling, it hides it
_REPLY = "\ufdd1"  # stands for a reply, to find what the template writes after one
_HELLO = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class ChatFiles:
    """What a worker needs from a checkpoint besides weights. It travels as JSON."""

    tokenizer: str
    template: str
    named_tokens: dict[str, str]  # bos_token and the like
    end_tokens: list[int]

    @staticmethod
    def read(folder: Path) -> "ChatFiles":
        if not (folder / "tokenizer.json").exists():
            raise UserError(f"{folder} has no tokenizer.json; save its tokenizer with transformers")
        source = (folder / "tokenizer.json").read_text(encoding="utf-8")
        settings = read_json(folder / "special_tokens_map.json")
        settings |= read_json(folder / "tokenizer_config.json")
        template = (read_json(folder / "chat_template.json") | settings).get("chat_template")
        if (folder / "chat_template.jinja").exists():
            template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not template:
            raise UserError(f"{folder} has no chat template; add a chat_template.jinja to it")
        named = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        # Any of three files may name end tokens. Sampling defaults beside them are ignored.
        ends = {Tokenizer.from_str(source).token_to_id(named.get("eos_token", ""))}
        for name in ("config.json", "generation_config.json"):
            ids = read_json(folder / name).get("eos_token_id")
            ends.update(ids if isinstance(ids, list) else [ids])
        if not (end_tokens := sorted(end for end in ends if end is not None)):
            raise UserError(f"{folder} names no end token; set eos_token_id in its config.json")
        return ChatFiles(source, template, named, end_tokens)


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)
        for m in value
    )


def without_thinking(reply: str) -> str:
    """What follows the reasoning. Reasoning that was cut off leaves nothing."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


class Chat:
    def __init__(self, files: ChatFiles, thinking: bool, began: str | None = None) -> None:
        now = datetime.fromisoformat(began) if began else datetime.now()
        self.files, self.thinking = files, thinking
        self._tokenizer = _load(files.tokenizer)
        added = self._tokenizer.get_added_tokens_decoder().values()
        self._special = _any_of(token.content for token in added if token.special)
        self._added = _any_of(token.content for token in added)  # also <tool_response> and such
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": 0} | how
        )
        jinja.globals.update(raise_exception=_refuse, strftime_now=now.strftime)
        # {% generation %} only marks the assistant's text for transformers.
        source = re.sub(r"({%[-+]?\s*)generation\b", r"\1if true", files.template)
        try:
            self._template = jinja.from_string(
                re.sub(r"({%[-+]?\s*end)generation", r"\1if", source)
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"the chat template is broken at line {error.lineno}: {error}"
            ) from None
        opening = self._render(_HELLO)
        self.knows_thinking = opening != self._render(_HELLO, enable_thinking=not thinking)
        self.knows_tools = bool(re.search(r"\btools\b", files.template))
        self._opens_thought = opening.rstrip().endswith("<think>")

    def prompt(
        self, messages: Messages, tools: Sequence[dict] = (), most: int = 2**40
    ) -> list[int]:
        """Of a prompt that cannot fit in `most` tokens, only enough is read to show that."""
        messages = _map_text(messages, lambda text: _hide(self._special, text))
        text = self._render(messages, tools=list(tools) or None)
        if len(text) > 32 * most and len(start := self._encode(text[: 32 * most])) > 2 * most:
            return start
        return self._encode(text)

    def observation(self, messages: Messages) -> list[int]:
        """The tokens between a reply's end token and the next reply.

        The real history is not rendered again, since templates rewrite it (Qwen3 drops thinking).
        """
        messages = _map_text(messages, lambda text: _hide(self._added, text))
        text = self._render([*_HELLO, {"role": "assistant", "content": _REPLY}, *messages])
        tokens = self._encode(text.partition(_REPLY)[2])
        closers = [i for i, token in enumerate(tokens[:3]) if token in self.files.end_tokens]
        return tokens[closers[0] + 1 :] if closers else tokens

    def reply(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode([t for t in tokens if t not in self.files.end_tokens])
        return f"<think>\n{text}" if self._opens_thought else text

    def _render(self, messages: Messages, **variables: Any) -> str:
        variables = {"tools": None, "enable_thinking": self.thinking} | variables
        return self._template.render(
            messages=messages, add_generation_prompt=True, **self.files.named_tokens, **variables
        )

    def _encode(self, text: str) -> list[int]:
        # add_special_tokens would put a second BOS before the template's own.
        if _BREAK not in text:
            return self._tokenizer.encode(text, add_special_tokens=False).ids
        tokens = []
        for piece in self._added.split(text):
            tokenizer = self._plain if _BREAK in piece else self._tokenizer
            tokens += tokenizer.encode(piece.replace(_BREAK, ""), add_special_tokens=False).ids
        return tokens

    @cached_property
    def _plain(self) -> Tokenizer:
        return _load(json.dumps(json.loads(self.files.tokenizer) | {"added_tokens": []}))


def _load(source: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(source)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((s for s in spellings if len(s) > 1), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _hide(tokens: re.Pattern[str], text: str) -> str:
    text = text.encode(errors="replace").decode()  # the tokenizer rejects lone surrogates
    return tokens.sub(lambda match: _BREAK.join(match[0]), text)


def _map_text(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, function) for item in value]
    return function(value) if isinstance(value, str) else value


def _refuse(message: str) -> NoReturn:
    raise UserError(f"the chat template refuses these messages: {message}")
