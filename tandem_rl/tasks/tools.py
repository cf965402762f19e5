"""Tools as text: schemas from Python functions, and calls from a model's reply."""

import ast
import contextlib
import enum
import inspect
import json
import math
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tandem_rl.episode import too_deep
from tandem_rl.model.chat import Messages

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_JSON_TYPES |= {list: "array", tuple: "array", dict: "object", type(None): "null"}
_CALL = re.compile(
    r"<function *=(?P<name>[^>\n]*)>(?P<body>.*?)(?P<closed></function>|\Z)"
    r"|<tool_call>(?!\s*<function=)(?P<json>.*?)(?P<ended></tool_call>|\Z)",
    re.DOTALL,
)
_MISTRAL = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\](\w*))?(?:\[ARGS\])?(.*)", re.DOTALL)
_PARAMETER = re.compile(r"<parameter *=([^>\n]*)>\n?(.*?)\n?(</parameter>|\Z)", re.DOTALL)


class Call(NamedTuple):
    name: str = ""
    arguments: dict[str, Any] = {}
    error: str = ""  # what to tell the model, if the call is malformed
    id: str = ""  # if the model gave it one


def schema(function: Callable) -> dict[str, Any]:
    """A JSON schema from type hints and a Google-style docstring, as chat templates expect."""
    summary, *sections = re.split(r"\n(Args|Returns|Raises):", inspect.getdoc(function) or "")
    described = dict(zip(sections[::2], sections[1::2], strict=True))
    entries = re.split(r"^ {1,4}(\w+)(?: \(.*?\))?:", described.get("Args", ""), flags=re.MULTILINE)
    notes = dict(zip(entries[1::2], entries[2::2], strict=True))
    hints = typing.get_type_hints(function)
    properties, required = {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            note = " ".join(notes.get(name, "").split())
            properties[name] = _type(hints.get(name, str)) | _described(note)
            required += [name] * (parameter.default is parameter.empty)
    parameters = {"type": "object", "properties": properties}
    parameters |= {"required": required} if required else {}
    tool = {"name": function.__name__, "description": summary.strip(), "parameters": parameters}
    if "return" in hints:
        note = described.get("Returns", "").strip()
        tool["return"] = _type(hints["return"]) | ({"description": note} if note else {})
    return {"type": "function", "function": tool}


def _described(note: str) -> dict[str, Any]:
    """As in transformers, a note may end with (choices: ["a", "b"])."""
    if found := re.search(r"\(choices:\s*(.*?)\)\s*$", note, re.IGNORECASE):
        with contextlib.suppress(ValueError):
            return {"enum": _literal(found[1]), "description": note[: found.start()].strip()}
    return {"description": note}


def _type(hint: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return {}
    if isinstance(hint, enum.EnumType):
        return _type(typing.Literal[tuple(member.value for member in list[Any](hint))])
    if origin is typing.Literal:
        return _type(type(arguments[0])) | {"enum": list(arguments)}
    if origin in (typing.Union, types.UnionType):
        options = [_type(option) for option in arguments if option is not type(None)]
        either = options[0] if len(options) == 1 else {"type": [o.get("type") for o in options]}
        return either | ({"nullable": True} if type(None) in arguments else {})
    items = {"items": _type(arguments[0])} if origin is list and arguments else {}
    return {"type": _JSON_TYPES.get(origin or hint, "object")} | items


def instructions(schemas: Sequence[dict[str, Any]], must_call: bool = False) -> str:
    """For the system message, when the chat template is not the one to describe the tools."""
    lines = ["You can use these functions:"]
    for tool in (schema["function"] for schema in schemas):
        lines += ["", f"{tool['name']}: {tool.get('description') or ''}"]
        parameters = tool.get("parameters") or {}
        for name, about in parameters.get("properties", {}).items():
            optional = "" if name in parameters.get("required", ()) else ", optional"
            kind = " | ".join(map(str, about.get("enum") or _kinds(about) or ["any"]))
            lines.append(f"  {name} ({kind}{optional}): {about.get('description', '')}")
        if re.search(r'"(properties|\$ref)":', json.dumps(parameters.get("properties"))):
            lines.append(f"  In full, as a JSON schema: {json.dumps(parameters)}")
    form = _written("NAME", {"KEY": "VALUE"})
    rule = "Every reply must call one." if must_call else "A reply with no call is final."
    return "\n".join([*lines, "", "To call one, write:", form, rule])


def with_manual(messages: Messages, schemas: Sequence[dict], must_call: bool = False) -> Messages:
    if not schemas:
        return messages
    has_system = messages[0]["role"] == "system"
    system = f"{messages[0]['content']}\n\n" * has_system + instructions(schemas, must_call)
    return [{"role": "system", "content": system}, *messages[has_system:]]


def _kinds(about: dict[str, Any]) -> list[str]:
    """The JSON types that a schema allows."""
    given = [option.get("type") for option in about.get("anyOf", [about])]
    return [kind for each in given for kind in (each if isinstance(each, list) else [each]) if kind]


def _written(name: str, arguments: dict[str, Any]) -> str:
    texts = {key: x if isinstance(x, str) else json.dumps(x) for key, x in arguments.items()}
    lines = [f"<parameter={key}>{text}</parameter>" for key, text in texts.items()]
    return "\n".join([f"<function={name}>", *lines, "</function>"])


def as_text(messages: Messages) -> Messages:
    """Calls are written out, and results are the user's. Roles alternate, as Gemma insists."""
    plain: Messages = []
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        text = message["content"] + "".join(_written(f["name"], f["arguments"]) for f in calls)
        role = "user" if message["role"] == "tool" else message["role"]
        if plain and plain[-1]["role"] == role:
            text = f"{plain.pop()['content']}\n\n{text}"
        kept = {k: x for k, x in message.items() if k not in ("tool_calls", "tool_call_id", "name")}
        plain.append(kept | {"role": role, "content": text})
    return plain


def without_calls(reply: str) -> str:
    """What else a reply that has calls says."""
    text = _CALL.sub("", reply).partition("[TOOL_CALLS]")[0]
    return "" if text == reply else text.strip()


def parse(reply: str) -> list[Call]:
    """Finds DeepSWE's <function=...>, Qwen's <tool_call>, [TOOL_CALLS] and Llama's bare JSON."""
    calls = []
    for match in _CALL.finditer(reply):
        if match["json"] is not None:
            unclosed = Call(error="close the call with </tool_call>")
            calls.append(_from_json(match["json"]) if match["ended"] else unclosed)
            continue
        parameters = _PARAMETER.findall(match["body"])
        if match["closed"] and all(closed for _, _, closed in parameters):
            calls.append(Call(match["name"].strip(), {k.strip(): v for k, v, _ in parameters}))
        else:
            calls.append(Call(error="close each parameter with </parameter>, then </function>"))
    calls = calls or [call for x in reply.split("[TOOL_CALLS]")[1:] for call in _from_mistral(x)]
    bare = reply.strip().removeprefix("<|python_tag|>")
    looks_like_call = re.match(r'\{\s*"(name|type)"', bare) and re.search(
        '"(parameters|arguments)"', bare
    )
    return [_from_json(bare)] if looks_like_call and not calls else calls


def _finite(text: str) -> float:
    """A call is recorded in its episode, which travels as strict JSON."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


_JSON = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)


def _from_mistral(text: str) -> list[Call]:
    """Older models write a JSON list of calls, and newer ones NAME[ARGS]{...}."""
    if found := _MISTRAL.match(text):
        return [_from_json({"name": found[1], "id": found[2], "arguments": found[3]})]
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(listed := _JSON.raw_decode(text.strip())[0], list):
            return [*map(_from_json, listed)]
    return [_from_json(text)]


def _from_json(given: Any) -> Call:
    try:
        call = _JSON.decode(given) if isinstance(given, str) else given
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
        if too_deep([[[[[[[arguments]]]]]]]):  # as deep as it will be in the episode
            raise ValueError("it is nested too deeply")
        return Call(call["name"] + "", {**arguments}, id=str(call.get("id") or ""))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return Call(error=f'a call must be JSON with a "name" and "arguments" ({error})')


def typed(arguments: dict[str, Any], function: Callable) -> dict[str, Any]:
    """<parameter> values are all text. Reads those that the function's hints say are not."""
    hints = typing.get_type_hints(function)
    return {name: _as(hints.get(name, str), name, value) for name, value in arguments.items()}


def by_schema(call: Call, schemas: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Likewise, by the tool's schema. A value of the wrong type is left for the tool to refuse."""
    tool: dict = next((s["function"] for s in schemas if s["function"]["name"] == call.name), {})
    properties, arguments = (tool.get("parameters") or {}).get("properties", {}), {**call.arguments}
    for name in arguments.keys() & properties.keys():
        with contextlib.suppress(ValueError, TypeError):
            value = _from_text(properties[name], name, arguments[name])
            arguments[name] = json.loads(json.dumps(value, allow_nan=False))
    return arguments


def _from_text(about: dict[str, Any], name: str, value: Any) -> Any:
    kinds = _kinds(about)
    if not isinstance(value, str):
        return value
    if (about.get("nullable") or "null" in kinds) and value.strip() in ("None", "null"):
        return None
    if "string" in kinds:
        return value
    try:
        return _literal(value.lower() if "boolean" in kinds else value)
    except ValueError:
        if kinds:
            raise ValueError(
                f"{name} must be of type {' or '.join(kinds)}, not {value!r}"
            ) from None
        return value


def _as(hint: Any, name: str, value: Any) -> Any:
    value = _from_text(about := _type(hint), name, value)
    for option in (hint, *typing.get_args(hint)):
        if isinstance(option, enum.EnumType) and value is not None:
            return [*map(option, value)] if "array" in _kinds(about) else option(value)
    return value


def _literal(text: str) -> Any:
    """JSON, or a value as Python writes it."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(error) from None
