"""Gradient rules, one module for each family of ops. All are imported on first use."""
