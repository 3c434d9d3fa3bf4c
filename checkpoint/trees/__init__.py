"""A caller's tree as named tensors, and back."""
