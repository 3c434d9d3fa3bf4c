"""Fixtures that start the test servers."""
