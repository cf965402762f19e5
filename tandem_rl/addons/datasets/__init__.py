"""Datasets: files as people save them, the hub, rows from Python, and a few that are built in."""

from tandem_rl.addons.datasets.loading import load
from tandem_rl.addons.datasets.sources import Split

__all__ = ["Split", "load"]
