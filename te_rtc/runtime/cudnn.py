"""Runs CudnnNorm steps through cuDNN's front end, which is loaded when the first one is bound."""

import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.cudnn_norm import CudnnNorm, NormProblem
from te_rtc.core.errors import CudaError, SetupError
from te_rtc.core.libraries import MIN_CUDNN
from te_rtc.runtime.devices import Context

_INSTALL = "install te-rtc[cudnn], or te-rtc[cudnn-cu13] for CUDA 13"
_DATA_TYPES = {
    dtypes.float32: "FLOAT",
    dtypes.float16: "HALF",
    dtypes.bfloat16: "BFLOAT16",
    dtypes.e4m3: "FP8_E4M3",
    dtypes.e5m2: "FP8_E5M2",
}
_TENSORS = (
    *("x", "gamma", "beta", "eps", "y", "mean", "rstd", "dy", "dx", "dgamma", "dbeta"),
    *("one", "gain", "unscaled", "scale", "amax"),
)
_UIDS = {name: uid for uid, name in enumerate(_TENSORS, 1)}

# A handle holds its stream, so it serves one thread at a time, and so does each graph.
_lock = threading.Lock()


class Library(NamedTuple):
    api: Any  # the module cudnn
    version: tuple[int, int, int]

    def __str__(self) -> str:
        return f"cuDNN {'.'.join(map(str, self.version))}"


@cache
def library() -> Library:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cudnn")  # first: the front end looks once, and in fewer places
        import cudnn

        number = cudnn.backend_version()
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise SetupError(f"the cuDNN backend did not load ({reason}); {_INSTALL}") from error
    found = Library(cudnn, (number // 10000, number // 100 % 100, number % 100))
    if found.version < MIN_CUDNN:
        raise SetupError(f"found {found}, but need {Library(None, MIN_CUDNN)}; {_INSTALL}")
    return found


@cache
def _handle(context: Context) -> int:
    """The context's cuDNN handle, which is never destroyed."""
    found = library()
    try:
        return int(found.api.create_handle())
    except RuntimeError as error:
        raise SetupError(
            f"{found} did not start on GPU {context.device.ordinal}: {error}; "
            f"if it is for a newer CUDA than the driver, {_INSTALL}"
        ) from error


def _describe(graph: Any, problem: NormProblem) -> None:
    """Adds gamma + 1, the norm, and the cast with its amax, which cuDNN fuses into one kernel.

    A matrix is a batch of 1x1 images with a channel to a column.
    """
    api, rows, cols, centers = library().api, problem.rows, problem.cols, problem.centers
    layouts = {
        **dict.fromkeys(("x", "dx"), (rows, cols, problem.input)),
        **dict.fromkeys(("y", "dy"), (rows, cols, problem.output)),
        **dict.fromkeys(("gamma", "beta", "dgamma", "dbeta"), (1, cols, problem.weight)),
        **dict.fromkeys(("mean", "rstd"), (rows, 1, dtypes.float32)),
        **dict.fromkeys(("eps", "scale", "amax"), (1, 1, dtypes.float32)),
        "unscaled": (rows, cols, dtypes.float32),
    }
    if problem.gain:
        layouts |= {"one": (1, 1, problem.gain), "gain": (1, cols, problem.gain)}

    def label(tensor: Any, name: str) -> Any:
        m, n, dtype = layouts[name]
        tensor.set_dim([m, n, 1, 1]).set_stride([n, 1, n, n]).set_name(name).set_uid(_UIDS[name])
        tensor.set_data_type(getattr(api.data_type, _DATA_TYPES[dtype]))
        return tensor

    def given(name: str) -> Any:
        return label(graph.tensor([], [], is_pass_by_value=name in ("eps", "one")), name)

    gain = given("gamma")
    if problem.gain:
        gain = label(graph.add(gain, given("one")), "gain")
    inputs = {"input": given("x"), "scale": gain}
    if problem.backward:
        inputs |= {"grad": given("dy"), "inv_variance": given("rstd")}
        if centers:
            dx, dgamma, dbeta = graph.layernorm_backward(**inputs, mean=given("mean"))
            results = {"dx": dx, "dgamma": dgamma, "dbeta": dbeta}
        else:
            dx, dgamma, _ = graph.rmsnorm_backward(**inputs, has_dbias=False)
            results = {"dx": dx, "dgamma": dgamma}
    else:
        inputs |= {"epsilon": given("eps"), "norm_forward_phase": api.norm_forward_phase.TRAINING}
        if centers:
            y, mean, rstd = graph.layernorm(**inputs, bias=given("beta"))
            results = {"y": y, "mean": mean, "rstd": rstd}
        else:
            y, rstd = graph.rmsnorm(**inputs)
            results = {"y": y, "rstd": rstd}
        if problem.casts:
            unscaled = label(y, "unscaled")
            results["y"] = graph.mul(unscaled, given("scale"))
            results["amax"] = graph.reduction(unscaled, api.reduction_mode.AMAX)
    for name, tensor in results.items():
        label(tensor, name).set_output(True)


def build(problem: NormProblem, **device: Any) -> Any:
    """A compiled graph. `device` is the front end's `handle`, or its `device_property`."""
    api = library().api
    float32 = api.data_type.FLOAT
    graph = api.pygraph(
        intermediate_data_type=float32, compute_data_type=float32, sm_count=problem.sms, **device
    )
    _describe(graph, problem)
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([api.heur_mode.A, api.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([api.numerical_note.NONDETERMINISTIC])
        graph.deselect_workspace_greater_than(problem.workspace_bytes)
        graph.check_support()
        graph.build_plans()
    except (api.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise CudaError(
            f'{library()} refused {problem} ({reason}); backend="native" takes it'
        ) from error
    if (needed := graph.get_workspace_size()) > problem.workspace_bytes:
        raise CudaError(
            f"{library()} wants {needed} bytes of scratch for {problem}, and has "
            f'{problem.workspace_bytes}; backend="native" takes it'
        )
    return graph


@cache  # never evicted: a graph's kernels go with it, and a captured CUDA graph may hold them
def _graph(problem: NormProblem, context: Context) -> Any:
    return build(problem, handle=_handle(context))


def bind(
    step: CudnnNorm, context: Context, slots: Mapping[str, int]
) -> Callable[[list[int], int], None]:
    """A function of (addresses, stream) that enqueues `step`.

    A buffer's address is addresses[slots[its name]]. The context must be current.
    """
    set_stream = library().api.set_stream
    with _lock:
        graph, handle = _graph(step.problem, context), _handle(context)
    operands = [(_UIDS[name], slots[at.buffer], at.offset) for name, at in step.operands]
    workspace_slot, workspace_offset = slots[step.workspace.buffer], step.workspace.offset
    by_value = {} if step.problem.backward else {_UIDS["eps"]: np.array(step.eps, np.float32)}
    if gain := step.problem.gain:
        by_value[_UIDS["one"]] = np.ones((), gain.numpy)

    def run(addresses: list[int], stream: int) -> None:
        pointers = {uid: addresses[slot] + offset for uid, slot, offset in operands}
        for uid, value in by_value.items():
            pointers[uid] = value.ctypes.data  # read on the host, during the call
        try:
            with _lock:
                set_stream(handle, stream)
                graph.execute(pointers, addresses[workspace_slot] + workspace_offset, handle)
        except RuntimeError as error:
            raise CudaError(f"{library()} failed on {step.problem}: {error}") from error

    return run
