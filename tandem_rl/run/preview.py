"""Before any work: shows what the model will really be asked, and warns of likely mistakes."""

from collections.abc import Callable

from tandem_rl.config import Config
from tandem_rl.console import say, warn
from tandem_rl.episode import Episode
from tandem_rl.hub.chat import Chat
from tandem_rl.hub.pretrained import Pretrained
from tandem_rl.model import families
from tandem_rl.optional import addon
from tandem_rl.tasks.problems import Problems
from tandem_rl.tasks.task import Task, with_system

SHAPE_PROMPTS = ("enable_thinking", "system_prompt", "prompt_template", "tool_format")
_JUST_ASK = ("math", "exact")  # the tasks that leave a prompt as it is


def show(c: Config, problems: Problems, source: Pretrained) -> Callable[[Episode], None]:
    """Returns what to call with the first episode: only that shows a prompt that a task builds."""
    chat = Chat(source.chat(c.chat_template), c.enable_thinking)

    def show_prompt(text: str) -> None:
        say(f"the first prompt of {problems.name}:\n  {shortened(text)!r}")

    def show_episode(episode: Episode) -> None:
        if c.task not in _JUST_ASK:
            show_prompt(chat.text(episode.tokens[: episode.prompt_length].tolist()))

    rows = [problems.rows[row] for row in problems.usable[:100]]
    conversations = [
        with_system(Task().reset(row), c.system_prompt) for row in rows if row.get("prompt")
    ]
    if c.task in _JUST_ASK:
        show_prompt(chat.rendered(conversations[0]))
        source.arch.check_tokens(chat.prompt(conversations[0], most=c.max_prompt_length))
    if "answer" in problems.columns:
        say(f"its answer: {repr(rows[0].get('answer'))[-200:]}")
    if problems.used:
        addon("datasets").preview(problems, conversations, chat)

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
    return show_episode


def shortened(text: str) -> str:
    return text if len(text) < 2000 else f"{text[:1000]} [...] {text[-1000:]}"
