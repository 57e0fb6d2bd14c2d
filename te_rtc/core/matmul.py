"""The step of a plan that cuBLASLt runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Matmul:
    pass
