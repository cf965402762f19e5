"""Tools: their schemas, the forms in which models call them, and TRL's environments."""

from tandem_rl.addons.tools.environments import ToolTask

__all__ = ["ToolTask"]
