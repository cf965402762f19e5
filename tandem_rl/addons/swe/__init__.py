"""Repairing repositories in a sandbox. See docs/swe.md."""

from tandem_rl.addons.swe.env import RepairEnv
from tandem_rl.addons.swe.runs import builtin_rows, prediction, skip_unstated, task_maker

__all__ = ["RepairEnv", "builtin_rows", "prediction", "skip_unstated", "task_maker"]
