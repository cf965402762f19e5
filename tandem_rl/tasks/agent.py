"""Any agent that speaks OpenAI's chat completions, as a task. See docs/agents.md.

The agent believes that it calls a model, and the episode loop that it calls a task. Its first
request is the prompt, each reply is a response, and what the next request adds is the observation.
"""

import contextlib
import json
import math
import time
from typing import Any

import numpy as np

from tandem_rl import calls
from tandem_rl.console import described, warn
from tandem_rl.model.chat import Messages, without_thinking
from tandem_rl.tasks import completions, tools
from tandem_rl.tasks.completions import Json, RequestError
from tandem_rl.tasks.endpoint import Endpoint
from tandem_rl.tasks.environments import TaskWithTools

_warned: set[tuple] = set()


class OpenAIAgent(TaskWithTools):
    """Subclass this, and write `play`."""

    __has_begun = False  # two underscores keep these names apart from the subclass's own

    def play(self, row: dict[str, Any], base_url: str, api_key: str) -> Any:
        """Runs the agent against this endpoint, and returns the reward. It may be async."""
        raise NotImplementedError("give the OpenAIAgent a play(self, row, base_url, api_key)")

    def reset(self, row: dict[str, Any]) -> Messages:
        self.__endpoint, self.__so_far, self.__is_over = Endpoint(), Messages(), False
        self.__playing = calls.Background(self.play, row, self.__endpoint.url, self.__endpoint.key)
        self.__has_begun = True
        if not (asked := self.__next_request()):
            self.__playing.outcome.result()
            raise RuntimeError(
                "the agent ended without a request; give its client base_url and api_key"
            )
        return self._with_manual(self._as_told(asked))

    def step(self, reply: str) -> Messages | None:
        tokens, mask = self._scene.episode.tokens, self._scene.episode.mask
        prompt, is_cut = len(np.trim_zeros(mask == 0, "b")), not self._scene.reply_ended
        usage = {"prompt_tokens": prompt, "completion_tokens": len(tokens) - prompt}
        usage["total_tokens"] = len(tokens)
        message = self.__message(reply)
        self.__so_far.append(completions.plain(message))
        reason = "length" if is_cut else "tool_calls" if self._calls_in_reply else "stop"
        self.__endpoint.answer(completions.response(self.__request, message, reason, usage))
        if asked := self.__next_request():
            return self._as_told(asked)
        if not is_cut:
            self.__playing.outcome.result()  # so that its error fails the episode
        return None

    def reward(self) -> float | None:
        """After a limit the agent hears of it, and earns 0 unless it still returns a reward."""
        c = self._scene.config
        self.__refuse_from_now_on(min(c.step_timeout_secs, c.reward_timeout_secs / 2))
        if not (outcome := self.__playing.outcome).done():
            return 0.0
        if (error := outcome.exception()) and str(self.__limit()) not in described(error):
            cause = described(error)
            self.__warn_once(type(error), f"at a limit, play raised, and so earned 0:\n{cause}")
        return 0.0 if error else outcome.result()

    def close(self) -> None:
        if self.__has_begun:
            with contextlib.closing(self.__endpoint), contextlib.closing(self.__playing):
                self.__refuse_from_now_on(min(1, self._scene.config.step_timeout_secs / 4))

    def __message(self, reply: str) -> Json:
        """As in vLLM, a malformed call is left in the text."""
        found = tools.parse(text := without_thinking(reply))
        may_call = self.__request.get("tools") and self.__request.get("tool_choice") != "none"
        self._calls_in_reply = found if may_call and not any(call.error for call in found) else []
        message: Json = {"role": "assistant", "content": text}
        if text != reply:
            thought = reply.removesuffix(text).replace("<think>", "").replace("</think>", "")
            message |= {"content": text.lstrip(), "reasoning_content": thought.strip()}
        for i, call in enumerate(self._calls_in_reply):
            arguments = json.dumps(tools.by_schema(call, self._tool_schemas))
            made = {"id": call.id or f"c{len(self.__so_far):05}{i:03}", "type": "function"}
            made_with = {"function": {"name": call.name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append(made | made_with)
        if self._calls_in_reply:
            message["content"] = tools.without_calls(text) or None
        return message

    def __next_request(self, seconds: float = math.inf) -> Messages | None:
        """What it adds to the conversation. None, if the agent has ended instead."""
        deadline = time.monotonic() + seconds
        while not self.__playing.outcome.done() and time.monotonic() < deadline:
            try:
                if (body := self.__endpoint.poll()) is not None:
                    return self.__accept(*completions.read(body))
            except RequestError as error:
                self.__endpoint.answer(error.body, error.status)
                if not self.__is_over:
                    self.__warn_once(f"{error!s:.9}", f"an agent's request was refused: {error}")
        return None

    def __warn_once(self, kind: object, message: str) -> None:
        if (type(self), kind) not in _warned:
            _warned.add((type(self), kind))
            warn(message)

    def __accept(self, request: Json, messages: Messages, schemas: list[Json]) -> Messages:
        if self.__is_over:
            raise self.__limit()
        added = completions.added(self.__so_far, messages)
        if not self.__so_far:
            self._tool_schemas = schemas
        elif any(schema not in self._tool_schemas for schema in schemas):
            raise RequestError("tools are part of the prompt, so the first request must list all")
        self.__request = request
        # Few templates show ids, so results are put in the order of their calls.
        made = self.__so_far[-1].get("tool_calls", ()) if self.__so_far else ()
        places = {call["id"]: place for place, call in enumerate(made)}
        self.__so_far += added
        return sorted(added, key=lambda message: places.get(message.get("tool_call_id"), math.inf))

    def __refuse_from_now_on(self, seconds: float) -> None:
        self.__is_over = True
        self.__endpoint.answer(self.__limit().body, 400)
        self.__next_request(seconds)

    def __limit(self) -> RequestError:
        c, episode = self._scene.config, self._scene.episode
        if episode.status not in ("truncated", "prompt too long"):
            return RequestError(f"this episode is over, with the status {episode.status}")
        most = c.max_prompt_length
        if episode.sampled:
            most = episode.prompt_length + c.max_response_length
        return RequestError(
            f"This model's maximum context length is {most} tokens. However, your messages "
            "resulted in more. The limits are --max_prompt_length, and --max_response_length for "
            "all that follows.",
            code="context_length_exceeded",
        )
