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
from tandem_rl.model.chat import Messages, without_thinking
from tandem_rl.tasks import completions, tools
from tandem_rl.tasks.completions import Json, RequestError
from tandem_rl.tasks.endpoint import Endpoint
from tandem_rl.tasks.environments import TaskWithTools


class OpenAIAgent(TaskWithTools):
    """Subclass this, and write `play`."""

    def play(self, row: dict[str, Any], base_url: str, api_key: str) -> Any:
        """Runs the agent against this endpoint, and returns the reward. It may be async."""
        raise NotImplementedError("give the OpenAIAgent a play(self, row, base_url, api_key)")

    def reset(self, row: dict[str, Any]) -> Messages:
        self._endpoint, self._so_far, self._is_over = Endpoint(), Messages(), False
        self._playing = calls.Background(self.play, row, self._endpoint.url, self._endpoint.key)
        if not (asked := self._next_request()):
            self._playing.outcome.result()
            raise RuntimeError(
                "the agent ended without a request; give its client base_url and api_key"
            )
        return self._with_manual(self._as_told(asked))

    def step(self, reply: str) -> Messages | None:
        tokens, mask = self._scene.episode.tokens, self._scene.episode.mask
        prompt, is_cut = int(np.flatnonzero(mask == 0)[-1]) + 1, not self._scene.reply_ended
        usage = {"prompt_tokens": prompt, "completion_tokens": len(tokens) - prompt}
        usage["total_tokens"] = len(tokens)
        message = self._message(reply)
        self._so_far.append(completions.plain(message))
        reason = "length" if is_cut else "tool_calls" if self._calls else "stop"
        self._endpoint.answer(completions.response(self._request, message, reason, usage))
        if asked := self._next_request():
            return self._as_told(asked)
        if not is_cut:
            self._playing.outcome.result()  # so that its error fails the episode
        return None

    def reward(self) -> float | None:
        """After a limit the agent hears of it, and earns 0 unless it still returns a reward."""
        c = self._scene.config
        self._refuse_from_now_on(min(c.step_timeout_secs, c.reward_timeout_secs / 2))
        outcome = self._playing.outcome
        return outcome.result() if outcome.done() and not outcome.exception() else 0.0

    def close(self) -> None:
        if hasattr(self, "_playing"):
            with contextlib.closing(self._endpoint), contextlib.closing(self._playing):
                self._refuse_from_now_on(min(1, self._scene.config.step_timeout_secs / 4))

    def _message(self, reply: str) -> Json:
        """As in vLLM, a malformed call is left in the text."""
        found = tools.parse(text := without_thinking(reply))
        may_call = self._request.get("tools") and self._request.get("tool_choice") != "none"
        self._calls = found if may_call and not any(call.error for call in found) else []
        message: Json = {"role": "assistant", "content": text}
        if text != reply:
            thought = reply.removesuffix(text).replace("<think>", "").replace("</think>", "")
            message |= {"content": text.lstrip(), "reasoning_content": thought.strip()}
        for i, call in enumerate(self._calls):
            arguments = json.dumps(tools.by_schema(call, self._schemas))
            made = {"id": call.id or f"c{len(self._so_far):05}{i:03}", "type": "function"}
            made_with = {"function": {"name": call.name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append(made | made_with)
        if self._calls:
            message["content"] = tools.without_calls(text) or None
        return message

    def _next_request(self, seconds: float = math.inf) -> Messages | None:
        """What it adds to the conversation. None, if the agent has ended instead."""
        deadline = time.monotonic() + seconds
        while not self._playing.outcome.done() and time.monotonic() < deadline:
            try:
                if (body := self._endpoint.poll()) is not None:
                    return self._accept(*completions.read(body))
            except RequestError as error:
                self._endpoint.answer(error.body, error.status)
        return None

    def _accept(self, request: Json, messages: Messages, schemas: list[Json]) -> Messages:
        if self._is_over:
            raise self._limit()
        added = completions.added(self._so_far, messages)
        if not self._so_far:
            self._schemas = schemas
        elif any(schema not in self._schemas for schema in schemas):
            raise RequestError("tools are part of the prompt, so the first request must list all")
        self._request = request
        self._so_far += added
        return added

    def _refuse_from_now_on(self, seconds: float) -> None:
        self._is_over = True
        self._endpoint.answer(self._limit().body, 400)
        self._next_request(seconds)

    def _limit(self) -> RequestError:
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
