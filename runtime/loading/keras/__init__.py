"""Keras models of every era, built as graphs."""
