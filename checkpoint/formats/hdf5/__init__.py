"""HDF5, alone or inside a `.keras` archive."""
