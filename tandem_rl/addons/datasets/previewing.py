"""Before a run, says how its dataset's columns were read, and warns of likely mistakes."""

from tandem_rl.console import say, warn
from tandem_rl.hub.chat import Chat, Messages
from tandem_rl.tasks.problems import Problems


def preview(problems: Problems, conversations: list[Messages], chat: Chat) -> None:
    """`conversations` are the prompts of the first rows."""
    paths = [path for each in problems.used.values() for path in each]
    taken = {*problems.used, *(path.partition(".")[0] for path in paths)}
    unused = [column for column in problems.columns if column not in taken]
    sources = "; ".join(f"the {role} is from {each}" for role, each in problems.used.items())
    say(f"columns: {sources}; unused, but for rewards and tasks: {unused!s:.1000}")

    texts = [message["content"][:10000] for messages in conversations for message in messages]
    control_token = chat.control.search("\n".join(texts))
    if control_token and not chat.is_raw:
        warn(
            f"a prompt holds {control_token[0]}, which will be read as plain text. If the prompts "
            "have their chat template already, add --chat_template none"
        )
    if any(x[-1]["role"] == "assistant" and len(x[-1]["content"]) > 40 for x in conversations):
        warn(
            "prompts end with the assistant's own words, and the model goes on from them. If those "
            "are the solution, leave them out, as with --prompt_column messages.0.content"
        )
