"""Datasets that are not built in: files, the hub and rows from Python."""

from tandem_rl.addons.datasets.loading import load
from tandem_rl.addons.datasets.previewing import preview

__all__ = ["load", "preview"]
