"""What a checkpoint may hold: limits and rules, and the passes that apply them."""
