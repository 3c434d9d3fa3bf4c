"""A model's files. Each kind is read as a `ModelFile`, and all are saved as a SavedModel."""
