"""How `core` tells the layers above it, which it may not import, that something has happened."""

from collections.abc import Callable

# Called whenever one of our JAX pytrees is made or unpickled. Each must be quick.
creation_hooks: list[Callable[[], None]] = []
