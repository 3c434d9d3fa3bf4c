"""Whole-checkpoint jobs that stream in bounded memory: convert, diff, statistics and copy."""
