"""Kernels. Each computes a plain formula in the way that is fastest on the current backend."""
