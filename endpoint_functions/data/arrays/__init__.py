"""Inputs that are already numbers: in memory, or in .npy, .npz, .pt and HDF5 files."""
