"""A call's scratch in one buffer: XLA's, or a workspace that the caller supplies."""

from contextvars import ContextVar

from te_rtc.core.plan import Plan
from te_rtc.core.quantizers import Array
from te_rtc.core.spec import VECTOR_BYTES, Spec, arena_offsets

WORKSPACE = "workspace"  # its name among a call's arguments, where no operator looks for it

# Set for the length of one function of the array API, by te.with_workspace.
supplied: ContextVar[Array | None] = ContextVar("workspace", default=None)


def scratch_offsets(plan: Plan) -> list[int]:
    """Where each of the plan's scratch arrays starts in one buffer, and last that buffer's size."""
    return arena_offsets(plan.scratch.values())


def offsets_in(workspace: Spec, plan: Plan) -> list[int]:
    """Where each of the plan's scratch arrays starts in the workspace.

    Raises if they do not fit.
    """
    *offsets, needed = scratch_offsets(plan)
    if workspace.nbytes < needed:
        raise ValueError(
            f"workspace has {workspace.nbytes} bytes, but this call needs {needed}; "
            "te.scratch_bytes gives the size"
        )
    if needed and workspace.align < VECTOR_BYTES:
        raise ValueError(
            f"workspace starts at a multiple of only {workspace.align} bytes; "
            f"use one that is aligned to {VECTOR_BYTES}"
        )
    return offsets
