"""Published checkpoints, their tokenizers and their chat templates."""
