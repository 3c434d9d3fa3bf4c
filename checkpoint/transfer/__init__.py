"""The one engine that moves and checksums byte ranges, for every format and scheme."""
