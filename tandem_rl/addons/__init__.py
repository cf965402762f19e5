"""What only some runs need. Delete any of it, or all: tandem_rl/parts.py is the only way in."""
