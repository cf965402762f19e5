"""Messages to tokens, by the checkpoint's own chat template and tokenizer.

Only the template may write control tokens. If a message's text happens to spell one, such as
`<|im_end|>` in a tool's output, it is tokenized as the ordinary characters that it is.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from tandem_rl.console import UserError

Messages = list[dict[str, Any]]
_BREAK = "\ufdd0"  # a Unicode noncharacter; put inside a control token's spelling, it hides it
_REPLY = "\ufdd1"  # stands for a reply, to find what the template writes after one
_HELLO = [{"role": "user", "content": "Hello"}]
_SYSTEM = {"role": "system", "content": _REPLY}
_ANSWERED = [*_HELLO, {"role": "assistant", "content": _REPLY}]
_CALL_TAGS = {"[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"}  # Mistral's, which are special tokens
RAW = "{# The text is used as it is. #}"  # begins the template of --chat_template none


@dataclass(frozen=True)
class ChatFiles:
    """What a worker needs from a checkpoint besides weights. It travels as JSON."""

    tokenizer: str
    template: str
    named_tokens: dict[str, str]  # bos_token and the like
    end_tokens: list[int]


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
        self.is_raw, added = (
            files.template.startswith(RAW),
            self._tokenizer.get_added_tokens_decoder(),
        )
        # Gemma adds runs of white space, which control nothing.
        spellings = {token.content for token in added.values() if token.content.strip("▁ \t\n")}
        self._added = _any_of(spellings)  # also <tool_response> and such
        # Pairs like <think> and </think> are part of a reply, even if they are special tokens.
        pairs = [(x, f"</{x[1:]}") for x in spellings - {*files.named_tokens.values()}]
        tags = {tag for pair in pairs if pair[1] in spellings for tag in pair} | _CALL_TAGS
        self._silent = {i for i, x in added.items() if x.special and x.content not in tags}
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
        try:
            self._knows_system = _REPLY in self._render([_SYSTEM, *_HELLO])
        except (UserError, jinja2.TemplateError):
            self._knows_system = False
        self._opens_thought = opening.rstrip().endswith("<think>")
        # Whatever the template writes around a turn is a control token, special or not.
        turns = {*self._added.findall(self._render([*_ANSWERED, *_HELLO]))} - tags
        self.control = _any_of(turns | {added[i].content for i in self._silent})

    def prompt(
        self, messages: Messages, tools: Sequence[dict] = (), most: int = 2**40
    ) -> list[int]:
        """Of a prompt that cannot fit in `most` tokens, only enough is read to show that."""
        if not self.is_raw:
            messages, tools = _map_text([messages, [*tools]], partial(_hide, self.control))
        text = self.rendered(messages, tools)
        if len(text) > 32 * most and len(start := self._encode(text[: 32 * most])) > 2 * most:
            return start
        return self._encode(text)

    def rendered(self, messages: Messages, tools: Sequence[dict] = ()) -> str:
        """If the last message is the assistant's, the model is to go on from it."""
        if not self._knows_system and [m["role"] for m in messages[:2]] == ["system", "user"]:
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        if messages and messages[-1]["role"] == "assistant":
            *messages, last = messages
            if last["content"]:
                begun = [*messages, last | {"content": last["content"] + _REPLY}]
                return self._render(begun, tools=list(tools) or None).rpartition(_REPLY)[0]
        return self._render(messages, tools=list(tools) or None)

    def first_words(self, messages: Messages) -> str:
        """What the prompt has already said of the first reply."""
        if messages[-1]["role"] == "assistant":
            return messages[-1]["content"]
        return "<think>\n" * (self.is_raw and messages[-1]["content"].rstrip().endswith("<think>"))

    def observation(self, messages: Messages, tools: Sequence[dict] = ()) -> list[int]:
        """The tokens between a reply's end token and the next reply.

        The real history is not rendered again, since templates rewrite it (Qwen3 drops thinking).
        """
        messages, tools = _map_text([messages, [*tools]], partial(_hide, self._added))
        for i, message in enumerate(messages):
            if message["role"] == "tool":
                message["tool_call_id"] = _call_id(message.get("tool_call_id"), i)
        text = self._render([*_ANSWERED, *messages], tools=list(tools) or None)
        tokens = self._encode(text.partition(_REPLY)[2])
        closers = [i for i, token in enumerate(tokens[:3]) if token in self.files.end_tokens]
        return tokens[closers[0] + 1 :] if closers else tokens

    def as_sampled(self, message: dict[str, Any]) -> list[int]:
        """The tokens that a model would sample to make this reply, its end token included."""
        message = _map_text(message, partial(_hide, self.control))
        calls, opening = message.get("tool_calls") or [], self._render(_HELLO)
        for i, call in enumerate(calls):
            call["id"] = _call_id(call.get("id"), i)
        whole = self._render([*_HELLO, message], add_generation_prompt=False)
        text = whole.removeprefix(opening)
        # Templates may drop a reply's thinking, and SmolLM3's leaves calls to its content.
        if text == whole or not all(call["function"]["name"] in text for call in calls):
            written = (f"<tool_call>\n{json.dumps(c['function'])}\n</tool_call>" for c in calls)
            content = message["content"].removeprefix("<think>\n" * self._opens_thought)
            text = "\n".join(filter(None, [content, *written]))
        tokens = self._encode(text)
        ends = [i for i, token in enumerate(tokens) if token in self.files.end_tokens]
        return (
            tokens[: ends[0] + 1]
            if ends
            else [*tokens, self.end_of_turn() or self.files.end_tokens[0]]
        )

    def end_of_turn(self) -> int | None:
        """The control token with which the template closes a reply, if it has one."""
        after = self._render(_ANSWERED, add_generation_prompt=False).partition(_REPLY)[2]
        closer = self.control.match(after.lstrip())
        return self._tokenizer.token_to_id(closer[0]) if closer else None

    def reply(self, tokens: list[int], first_words: str = "") -> str:
        spoken = [t for t in tokens if t not in self.files.end_tokens and t not in self._silent]
        return (first_words or "<think>\n" * self._opens_thought) + self.text(spoken)

    def text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _render(self, messages: Messages, **variables: Any) -> str:
        variables = {"tools": None, "enable_thinking": self.thinking} | variables
        variables.setdefault("add_generation_prompt", True)
        return self._template.render(messages=messages, **self.files.named_tokens, **variables)

    def _encode(self, text: str) -> list[int]:
        """add_special_tokens would put a second BOS before the template's own."""
        text = text.encode(errors="replace").decode()  # the tokenizer rejects lone surrogates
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


def _call_id(given: str | None, index: int) -> str:
    """Mistral's template demands nine characters, though its model may write none."""
    return given if given and len(given) == 9 else f"call{index:05}"


def _load(source: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(source)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((s for s in spellings if len(s) > 1), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _hide(tokens: re.Pattern[str], text: str) -> str:
    return tokens.sub(lambda match: _BREAK.join(match[0]), text)


def _map_text(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, function) for item in value]
    return function(value) if isinstance(value, str) else value


def _refuse(message: str) -> NoReturn:
    raise UserError(f"the chat template refuses these messages: {message}")
