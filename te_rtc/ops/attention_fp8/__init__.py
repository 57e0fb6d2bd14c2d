"""Attention in FP8: a cast of q, k and v, and the two passes that read what it writes."""
