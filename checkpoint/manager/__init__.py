"""Checkpointing a training run: numbered steps, retention and background saves."""
