"""Tools as text: schemas from Python functions, and calls from a model's reply."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_JSON_TYPES |= {list: "array", tuple: "array", dict: "object", type(None): "null"}
_CALL = re.compile(
    r"<function=(?P<name>[^>\n]*)>(?P<body>.*?)(?P<closed></function>|\Z)"
    r"|<tool_call>(?!\s*<function=)(?P<json>.*?)(?:</tool_call>|\Z)",
    re.DOTALL,
)
_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)\n?(</parameter>|\Z)", re.DOTALL)


class Call(NamedTuple):
    name: str = ""
    arguments: dict[str, Any] = {}
    error: str = ""  # what to tell the model, if the call is malformed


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
            properties[name] = _type(hints.get(name, str)) | {"description": note}
            required += [name] * (parameter.default is parameter.empty)
    parameters = {"type": "object", "properties": properties}
    parameters |= {"required": required} if required else {}
    tool = {"name": function.__name__, "description": summary.strip(), "parameters": parameters}
    if "return" in hints:
        note = described.get("Returns", "").strip()
        tool["return"] = _type(hints["return"]) | ({"description": note} if note else {})
    return {"type": "function", "function": tool}


def _type(hint: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return _type(type(arguments[0])) | {"enum": list(arguments)}
    if origin in (typing.Union, types.UnionType):
        options = [_type(option) for option in arguments if option is not type(None)]
        either = options[0] if len(options) == 1 else {"type": [o["type"] for o in options]}
        return either | ({"nullable": True} if type(None) in arguments else {})
    items = {"items": _type(arguments[0])} if origin is list and arguments else {}
    return {"type": _JSON_TYPES.get(origin or hint, "object")} | items


def instructions(schemas: list[dict[str, Any]]) -> str:
    """For the system message, when the chat template is not the one to describe the tools."""
    lines = ["You can use these functions:"]
    for tool in (schema["function"] for schema in schemas):
        lines += ["", f"{tool['name']}: {tool['description']}"]
        for name, about in tool["parameters"]["properties"].items():
            optional = "" if name in tool["parameters"].get("required", ()) else ", optional"
            kind = " | ".join(map(str, about.get("enum", [about["type"]])))
            lines.append(f"  {name} ({kind}{optional}): {about['description']}")
    form = "<function=NAME>\n<parameter=KEY>VALUE</parameter>\n</function>"
    return "\n".join([*lines, "", "To call one, write:", form, "A reply with no call is final."])


def parse(reply: str) -> list[Call]:
    """Finds calls in DeepSWE's <function=...>, Qwen's <tool_call> and Llama 3's bare JSON forms."""
    calls = []
    for match in _CALL.finditer(reply):
        if match["json"] is not None:
            calls.append(_from_json(match["json"]))
            continue
        parameters = _PARAMETER.findall(match["body"])
        if match["closed"] and all(closed for _, _, closed in parameters):
            calls.append(Call(match["name"].strip(), {k.strip(): v for k, v, _ in parameters}))
        else:
            calls.append(Call(error="close each parameter with </parameter>, then </function>"))
    bare = reply.strip().removeprefix("<|python_tag|>")
    looks_like_call = re.match(r'\{\s*"(name|type)"', bare) and re.search(
        '"(parameters|arguments)"', bare
    )
    return [_from_json(bare)] if looks_like_call and not calls else calls


def _from_json(text: str) -> Call:
    try:
        call = json.loads(text, strict=False)
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return Call(call["name"] + "", {**arguments})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return Call(error=f'a call must be JSON with a "name" and "arguments" ({error})')


def typed(arguments: dict[str, Any], tool: dict[str, Any]) -> dict[str, Any]:
    """<parameter> values are all text. Reads those that the schema says are not."""
    properties, result = tool["function"]["parameters"]["properties"], dict(arguments)
    for name, value in arguments.items():
        kind = properties.get(name, {}).get("type", "string")
        if isinstance(value, str) and "string" not in kind:
            try:
                result[name] = json.loads(value.lower() if kind == "boolean" else value)
            except ValueError:
                raise ValueError(f"{name} must be of type {kind}, not {value!r}") from None
    return result
