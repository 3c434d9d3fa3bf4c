"""What a command finds out, where the library has no record of it. Nothing here prints."""
