"""Objects with `state_dict` and `load_state_dict`, whose stored state is its own template."""
