"""A task of two turns, played by an agent that rewrites its history. It needs `pip install openai`.

    python examples/two_turns.py train > train.jsonl
    python examples/two_turns.py test > test.jsonl
    tandem-trainer --recipe compare --task examples/two_turns.py:Errand --dataset train.jsonl \
        --eval_dataset test.jsonl --num_generations 8 --max_steps 24 --warmup_steps 3 \
        --max_response_length 32 --output_dir runs/errand
    python examples/two_turns.py report runs/errand/evaluations/*

An animal is at the farm and a food at the shop. The right place shows an adjective, which is good
or bad. Only that outcome is rewarded. The agent tidies the first reply before it sends it back, so
each episode has two branches.
"""

import functools
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from openai import OpenAI

from tandem_rl.tasks import OpenAIAgent

# Of each kind, 20 words are for training and the last 10 are held out.
WORDS = {
    "farm": "cow horse pig sheep goat hen duck goose donkey rabbit dog cat mouse bull calf pony "
    "mule rooster fox owl deer wolf bear lion tiger zebra camel monkey frog eagle",
    "shop": "bread cheese pizza pasta rice soup cake cookie butter salad apple banana candy sugar "
    "honey pie noodles cereal yogurt jam sandwich chocolate pancake biscuit muffin tomato "
    "popcorn pudding waffle lemon",
    "good": "great lovely happy kind superb fine nice pleasant excellent wonderful brilliant "
    "friendly perfect cheerful amazing gentle fantastic charming joyful splendid beautiful "
    "delightful marvelous terrific helpful generous awesome graceful elegant fabulous",
    "bad": "awful terrible sad cruel nasty horrible poor ugly dreadful angry rude evil miserable "
    "rotten filthy wicked gloomy mean vile lousy disgusting hateful painful hostile toxic "
    "horrid selfish useless dirty tragic",
}
RULES = "For an animal say farm, and for a food say shop. For an adjective say good or bad."
EXAMPLES = [
    ("llama", "farm", "sweet", "good"),
    ("toast", "shop", "grim", "bad"),
    ("burger", "shop", "merry", "good"),
    ("badger", "farm", "foul", "bad"),
]


def turns(*texts: str) -> list[Any]:
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@functools.cache
def shared_client() -> OpenAI:
    """A new client loads its certificates, which takes longer than a small model's episode."""
    return OpenAI(api_key="unset")


class Errand(OpenAIAgent):
    def play(self, row: dict[str, Any], base_url: str, api_key: str) -> float:
        client = shared_client().with_options(base_url=base_url, api_key=api_key)
        shown = [text for example in EXAMPLES for text in example]

        def ask(*texts: str) -> str:
            messages = [{"role": "system", "content": RULES}, *turns(*shown, *texts)]
            answer = client.chat.completions.create(model="any", messages=messages, max_tokens=1)
            return (answer.choices[0].message.content or "").strip().lower()

        place = ask(row["thing"])
        is_there = place == row["place"]
        verdict = ask(row["thing"], f"({place})", row["adjective"] if is_there else "nothing")
        return float(is_there and verdict == row["verdict"])


def rows(split: str) -> list[dict[str, str]]:
    words = {
        kind: text.split()[:20] if split == "train" else text.split()[20:]
        for kind, text in WORDS.items()
    }
    return [
        {
            "thing": thing,
            "place": place,
            "adjective": words[verdict][(i + shift) % len(words[verdict])],
            "verdict": verdict,
        }
        for place, verdict, shift in itertools.product(["farm", "shop"], ["good", "bad"], [0, 3, 7])
        for i, thing in enumerate(words[place])
    ]


def report(path: str) -> None:
    """Each turn's accuracy, and how often its reply is one of the two words at all."""
    problems = rows("test")
    firsts = []
    seconds = []
    for episode in map(json.loads, Path(path).read_text().splitlines()):
        row = problems[episode["row"]]
        place, verdict = (
            episode["messages"][i]["content"].strip().lower() for i in episode["replies"]
        )
        firsts.append((place == row["place"], place in ("farm", "shop")))
        if place == row["place"]:
            seconds.append((verdict == row["verdict"], verdict in ("good", "bad")))
    print(f"{path}: both right {sum(right for right, _ in seconds) / len(firsts):.1%}")
    for name, replies in ("place", firsts), ("verdict, where the place was right", seconds):
        right, valid = (sum(each[i] for each in replies) / max(len(replies), 1) for i in (0, 1))
        print(f"  {name}: {right:.1%} right, {valid:.1%} in the right form")


if __name__ == "__main__":
    if sys.argv[1] == "report":
        for name in sys.argv[2:]:
            report(name)
    else:
        print(*map(json.dumps, rows(sys.argv[1])), sep="\n")
