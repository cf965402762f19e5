"""Users' own tasks and rewards: finding them, and running them as their authors tested them."""

from tandem_rl.addons.user_code.conventions import check_signatures
from tandem_rl.addons.user_code.importing import fingerprints, task_maker
from tandem_rl.addons.user_code.rewards import RewardFunctions

__all__ = ["RewardFunctions", "check_signatures", "fingerprints", "task_maker"]
