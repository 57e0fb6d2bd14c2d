"""Operators: for each, its checks and output specs, NumPy reference and launch plan."""
