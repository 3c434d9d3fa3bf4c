"""Saving and loading trees, alone or in a group, and reading parts of an open checkpoint."""
