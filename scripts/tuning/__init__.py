"""Searches the tile kernel's tunings on the GPU at hand: python -m scripts.tuning --help."""
