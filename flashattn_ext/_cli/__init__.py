"""What `python -m flashattn_ext` runs. Each command's `run` returns the exit status."""
