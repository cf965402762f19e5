"""What only some runs need. Delete any of it, or all: tandem_rl/optional.py is the only way in."""
