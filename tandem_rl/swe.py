"""The public name of the repair add-on's environment."""

from tandem_rl import parts

__all__ = ["RepairEnv"]

RepairEnv = parts.repair_class()
