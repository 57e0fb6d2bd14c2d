"""Searches the kernels' tunings on the GPU at hand: python -m scripts.tuning --help."""
