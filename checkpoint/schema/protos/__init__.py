"""TensorFlow's messages, as far as fsio needs them. `make protos` generates the modules."""
