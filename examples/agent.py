"""An agent written for OpenAI's API, trained as it is. It needs `pip install openai`.

A small model cannot call tools at first, so `python examples/agent.py > calls.jsonl` writes a few
conversations for a supervised start. docs/agents.md has the commands that follow.
"""

import json
import random
from typing import Any

from openai import OpenAI

from tandem_rl.rewards import numeric_answer
from tandem_rl.tasks import OpenAIAgent

NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
MULTIPLY = {
    "name": "multiply",
    "description": "Multiplies two numbers.",
    "parameters": {"type": "object", "properties": NUMBERS, "required": ["a", "b"]},
}
TOOLS: list[Any] = [{"type": "function", "function": MULTIPLY}]


def solve(client: OpenAI, question: str) -> str:
    """The agent that you already have. It knows nothing of Tandem."""
    messages: list[Any] = [{"role": "user", "content": question}]
    while True:
        response = client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        messages.append(reply := response.choices[0].message)
        if not reply.tool_calls:
            return reply.content or ""
        for call in reply.tool_calls:
            a, b = map(json.loads(call.function.arguments).get, "ab")
            result = a * b if type(a) is type(b) is int else "Error: a and b must be integers"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


class Multiplier(OpenAIAgent):
    def play(self, row: dict[str, Any], base_url: str, api_key: str) -> float | None:
        with OpenAI(base_url=base_url, api_key=api_key) as client:
            return numeric_answer([solve(client, row["prompt"])], [row["answer"]])[0]


def demonstration(a: int, b: int) -> dict[str, Any]:
    call = {"name": "multiply", "arguments": json.dumps({"a": a, "b": b})}
    messages = [
        {"role": "user", "content": f"What is {a} * {b}?"},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": str(a * b)},
    ]
    return {"messages": messages, "tools": TOOLS}


if __name__ == "__main__":
    dice = random.Random(0)
    for _ in range(64):
        print(json.dumps(demonstration(dice.randrange(2, 10), dice.randrange(2, 10))))
