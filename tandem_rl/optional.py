"""The core's one way into tandem_rl/addons. Each add-on is imported when it is first needed."""

import importlib
from typing import Any

from tandem_rl.console import UserError

NEEDED_FOR = {
    "agents": "OpenAIAgent",
    "charts": "drawing charts",
    "cluster": "--coordinator",
    "datasets": "a dataset that is not built in",
    "derived_models": "a --model_id that is an adapter or a run's checkpoint",
    "lora": "--lora_rank",
    "scoring": "--score",
    "swe": "repairing repositories",
    "symbolic": "an answer that is a formula",
    "threaded_workers": "a local worker on a TPU",
    "tools": "a --task that is not a Task",
    "user_code": "a --task or --reward of your own",
}


class MissingAddonError(UserError):
    pass


def addon(name: str) -> Any:
    try:
        return importlib.import_module(f"tandem_rl.addons.{name}")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("tandem_rl.addons"):
            raise
        message = f"{NEEDED_FOR[name]} needs {error.name}, which this copy of Tandem lacks"
        raise MissingAddonError(message) from None
