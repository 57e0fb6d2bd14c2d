"""Array kinds: how to describe, allocate and find the stream in each framework."""
