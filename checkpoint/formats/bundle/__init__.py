"""TensorFlow's bundle: an index, and data files."""
