"""Checkpointing a training run: numbered steps, and background, incremental and group saves."""
