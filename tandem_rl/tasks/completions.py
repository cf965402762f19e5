"""OpenAI's chat completions as data: requests to plain messages, and replies to responses."""

import json
import time
from typing import Any

from tandem_rl.episode import too_deep
from tandem_rl.model.chat import Messages, without_thinking

Json = dict[str, Any]
_ROLES = "system", "developer", "user", "assistant", "tool"


class RequestError(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "code": code}}


def read(body: bytes) -> tuple[Json, Messages, list[Json]]:
    """The request, its messages as a chat template takes them, and its tools."""
    try:
        request = json.loads(body)
        messages, schemas = [*map(plain, request["messages"])], request.get("tools") or []
        json.dumps(messages, allow_nan=False)  # as they must travel
        if too_deep([[[messages]]]) or not all(tool["function"]["name"] + "" for tool in schemas):
            raise ValueError("a value is nested too deeply, or a tool has no name")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RequestError(
            f"this is not a chat completion of text and functions: {error!r}"
        ) from None
    if not messages or messages[-1]["role"] == "assistant":
        raise RequestError("the last message must be the user's or a tool's")
    if request.get("n") not in (None, 1):
        raise RequestError("n must be 1: an episode is one conversation")
    if request.get("functions"):
        raise RequestError("functions is no longer part of the API; send them as tools")
    return request, messages, schemas


def plain(message: Json) -> Json:
    content, role = message.get("content") or "", message["role"]
    if role not in _ROLES or message.get("function_call"):
        raise ValueError(f"a role must be one of {_ROLES}, and a call must be in tool_calls")
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    result = {"role": "system" if role == "developer" else role, "content": content + ""}
    if calls := message.get("tool_calls"):
        result["tool_calls"] = [*map(_plain_call, calls)]
    return result | {key: message[key] + "" for key in ("name", "tool_call_id") if message.get(key)}


def _plain_call(call: Json) -> Json:
    arguments = call["function"].get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    function = {"name": call["function"]["name"] + "", "arguments": {**arguments}}
    return {"id": call.get("id"), "type": "function", "function": function}


def _meaning(message: Json) -> tuple:
    """Clients write messages again, so ids, key order, outer spaces and thinking do not count."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    role, text = message["role"], message["content"]
    return role, (without_thinking(text) if role == "assistant" else text).strip(), calls


def added(history: Messages, messages: Messages) -> Messages:
    """The messages that follow the conversation so far."""
    for i, known in enumerate(history):
        if i == len(messages) or _meaning(known) != _meaning(messages[i]):
            raise RequestError(
                f"messages[{i}] is not the {known['role']} message of the conversation so far. An "
                "episode is one record of tokens, so each request must repeat the one before and "
                "its reply, and then add to them. Trimming, summarizing, asking again and side "
                "conversations cannot be trained."
            )
    return messages[len(history) :]


def response(request: Json, message: Json, finish_reason: str, usage: Json) -> Json | list[Json]:
    """One object, or the chunks of a stream."""
    now = time.time()
    about = {"id": f"chatcmpl-{now:.6f}", "created": int(now), "model": request.get("model")}
    choice = {"index": 0, "logprobs": None, "finish_reason": finish_reason}
    if not request.get("stream"):
        whole = {"object": "chat.completion", "choices": [choice | {"message": message}]}
        return about | whole | {"usage": usage}
    if calls := message.get("tool_calls"):
        message = message | {"tool_calls": [call | {"index": i} for i, call in enumerate(calls)]}
    chunks: list[Json] = [
        {"choices": [choice | {"delta": message, "finish_reason": None}]},
        {"choices": [choice | {"delta": {}}]},
    ]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    return [about | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]
