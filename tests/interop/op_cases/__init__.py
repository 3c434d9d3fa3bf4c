"""Case tables for test_kernels.py: each module has a list called `CASES`."""
