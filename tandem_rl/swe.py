"""The public name of the repair add-on's environment."""

from tandem_rl.optional import addon

__all__ = ["RepairEnv"]

RepairEnv = addon("swe").RepairEnv
