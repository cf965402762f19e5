"""One guessing game, written in both of the forms that --task accepts.

python trainer_worker.py --recipe demo --output_dir runs/guess --max_response_length 128 \
    --task examples/tasks.py:GuessByTalking
"""

import re
from typing import Any

from tandem_rl.tasks import Task

RULES = "Guess my number, from 1 to 99."


def hint(guess: int, secret: int) -> str:
    return "Right." if guess == secret else "Higher." if guess < secret else "Lower."


class GuessByTalking(Task):
    """Tandem's text protocol: messages in, a reply out."""

    def reset(self, row: dict[str, Any]) -> list[dict[str, str]]:
        self.secret = int(row["answer"])
        self.guess = 0
        return [{"role": "user", "content": RULES}]

    def step(self, reply: str) -> list[dict[str, str]] | None:
        self.guess = int((re.findall(r"\d{1,2}", reply) or ["0"])[-1])
        if self.guess == self.secret:
            return None
        return [{"role": "user", "content": hint(self.guess, self.secret)}]

    def reward(self) -> float:
        return 1 - abs(self.guess - self.secret) / 100


class GuessWithTools:
    """TRL's environment convention: public methods are tools, described by their docstrings."""

    def reset(self, answer: str, **row: Any) -> str:
        self._secret = int(answer)
        self._won = False
        return f" The result is my number. {RULES}"  # added to the row's prompt

    def guess(self, number: int) -> str:
        """Tries a number, and says which way to go.

        Args:
            number: The guess.
        """
        self._won |= number == self._secret
        return hint(number, self._secret)

    def get_reward(self) -> float:
        return float(self._won)
