"""Jobs on whole checkpoints, in bounded memory: verify, diff, convert, copy and remove."""
