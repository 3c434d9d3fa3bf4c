"""From a user's path to a checkpoint's files."""
