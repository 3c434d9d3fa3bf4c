"""numpy's archive of arrays."""
