"""Kernels that are written by hand, because their points depend on each other."""
