"""The public name of the repair add-on's environment."""

from tandem_rl.optional import addon

RepairEnv = addon("swe").RepairEnv
