"""Before any work: shows what the model will really be asked, and warns of likely mistakes."""

import numpy as np

from tandem_rl.config import Config
from tandem_rl.console import say, warn
from tandem_rl.data.problems import Problems
from tandem_rl.episode import Episode
from tandem_rl.model import families
from tandem_rl.model.chat import Chat
from tandem_rl.model.pretrained import Pretrained
from tandem_rl.tasks.task import Task, with_system

SHAPE_PROMPTS = ("enable_thinking", "system_prompt", "prompt_template", "tool_format")
_JUST_ASK = ("math", "exact")  # the tasks that leave a prompt as it is


def show(c: Config, problems: Problems, source: Pretrained, chat: Chat) -> None:
    rows = [problems[row] for row in problems.usable[:100]]
    conversations = [
        with_system(Task().reset(row), c.system_prompt) for row in rows if row.get("prompt")
    ]
    if conversations:
        text, task = chat.rendered(conversations[0]), c.task not in _JUST_ASK
        say(f"the first prompt of {problems.name}{', before the task changes it' * task}:")
        say(f"  {_shortened(text)!r}")
        source.arch.check_tokens(chat.prompt(conversations[0], most=c.max_prompt_length))
    if "answer" in problems.columns:
        say(f"its answer: {repr(rows[0]['answer'])[-200:]}")
    if problems.used:
        paths = [path for each in problems.used.values() for path in each]
        taken = {*problems.used, *(path.partition(".")[0] for path in paths)}
        unused = [column for column in problems.columns if column not in taken]
        sources = "; ".join(f"the {role} is from {each}" for role, each in problems.used.items())
        say(f"columns: {sources}; unused, but for rewards and tasks: {unused!s:.1000}")

    texts = [message["content"][:10000] for messages in conversations for message in messages]
    if not chat.is_raw and (found := next(filter(None, map(chat.control.search, texts)), None)):
        warn(
            f"a prompt holds {found[0]}, which will be read as plain text. If the prompts have "
            "their chat template already, add --chat_template none"
        )
    if any(x[-1]["role"] == "assistant" and len(x[-1]["content"]) > 40 for x in conversations):
        warn(
            "prompts end with the assistant's own words, and the model goes on from them. If those "
            "are the solution, leave them out, as with --prompt_column messages.0.content"
        )
    limit = families.context(source.config)
    if c.max_prompt_length + c.max_response_length > limit:
        warn(
            f"--max_prompt_length {c.max_prompt_length} and --max_response_length "
            f"{c.max_response_length} add up to more than the model's max_position_embeddings of "
            f"{limit:.0f}, beyond which it is untrained; lower one of them"
        )
    before = source.trained_with
    changed = [x for x in SHAPE_PROMPTS if before.get(x, getattr(c, x)) != getattr(c, x)]
    if c.task in _JUST_ASK and before.get("task", c.task) not in _JUST_ASK:
        changed.append("task")
    if changed:
        flags = ", ".join(f"--{name} {before[name]!r}" for name in changed)
        warn(f"this model was trained with {flags}, so its prompts differ here. Repeat those flags")


def show_learned(chat: Chat, episode: Episode) -> None:
    parts = np.split(episode.tokens, np.flatnonzero(np.diff(episode.mask)) + 1)
    texts = [chat.text(part.tolist()) for part in parts]
    marked = "".join(f"[[{text}]]" if i % 2 else text for i, text in enumerate(texts))
    say(f"the first row, of which the [[marked]] parts are learned:\n  {_shortened(marked)!r}")


def _shortened(text: str) -> str:
    return text if len(text) < 2000 else f"{text[:1000]} [...] {text[-1000:]}"
