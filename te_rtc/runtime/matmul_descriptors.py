"""A Matmul step in cuBLASLt's terms.

cuBLASLt is column-major, so it sees a row-major d = a @ b.T as d.T = b @ a.T: its A is our b, its B
is our a, and its m is our n.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from te_rtc.core import dtypes
from te_rtc.core.matmul import Epilogue, Matmul, Problem, Side, bias_dtype
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import VECTOR_BYTES

# cudaDataType_t, cublasComputeType_t and cublasOperation_t, which the cuBLASLt binding lacks.
_DATA_TYPES = {
    dtypes.float32: 0,
    dtypes.float16: 2,
    dtypes.bfloat16: 14,
    dtypes.e4m3: 28,
    dtypes.e5m2: 29,
    dtypes.e2m1: 33,
}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_OP_N, _OP_T = 0, 1

# By whether there is a bias or a dbias.
_EPILOGUES = {
    (Epilogue.NONE, False): "DEFAULT",
    (Epilogue.NONE, True): "BIAS",
    (Epilogue.GELU, False): "GELU_AUX",
    (Epilogue.GELU, True): "GELU_AUX_BIAS",
    (Epilogue.DGELU, False): "DGELU",
    (Epilogue.DGELU, True): "DGELU_BGRAD",
    (Epilogue.SUM_A, True): "BGRADB",
    (Epilogue.SUM_B, True): "BGRADA",
}


def set_attribute(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class Layouts:
    """The matrices' descriptors.

    They never change, so threads share them. `api` is the module nvmath.bindings.cublasLt.
    """

    def __init__(self, api: Any, problem: Problem) -> None:
        self._api, self._batch = api, problem.batch
        self._destroy = api.matrix_layout_destroy
        self._owned: list[int] = []
        m, n, k = problem.m, problem.n, problem.k
        self.a, self.b = self._side(problem.a, m, k), self._side(problem.b, n, k)
        self.c = self.d = self._layout(problem.dtype, n, m, problem.d_pitch, m * n)
        if problem.dtype in dtypes.FP8:  # there is no C, but its type selects the kernel
            self.c = self._layout(bias_dtype(problem.a.dtype, problem.dtype), n, m, n, m * n)

    def __del__(self) -> None:
        for layout in self._owned:
            self._destroy(layout)

    def _layout(
        self, dtype: dtypes.DType, contiguous: int, strided: int, pitch: int, batch_stride: int
    ) -> int:
        api = self._api
        layout: int = api.matrix_layout_create(_DATA_TYPES[dtype], contiguous, strided, pitch)
        self._owned.append(layout)
        if self._batch > 1:
            name, setter = api.MatrixLayoutAttribute, api.matrix_layout_set_attribute
            set_attribute(setter, layout, name.BATCH_COUNT, ctypes.c_int32(self._batch))
            set_attribute(setter, layout, name.STRIDED_BATCH_OFFSET, ctypes.c_int64(batch_stride))
        return layout

    def _side(self, side: Side, rows: int, k: int) -> int:
        contiguous, strided = (k, rows) if side.k_contiguous else (rows, k)
        return self._layout(side.dtype, contiguous, strided, side.pitch, side.batch_stride)


class Operation:
    """The matmul's descriptor.

    It holds some of a call's addresses, so it serves one thread at a time.
    """

    def __init__(self, api: Any, problem: Problem) -> None:
        a, b, name = problem.a, problem.b, api.MatmulDescAttribute
        compute = _COMPUTE_32F_FAST_TF32 if a.dtype is dtypes.float32 else _COMPUTE_32F
        self._destroy = api.matmul_desc_destroy
        self.handle: int = api.matmul_desc_create(compute, _DATA_TYPES[dtypes.float32])
        put = partial(set_attribute, api.matmul_desc_set_attribute, self.handle)

        put(name.TRANSA, ctypes.c_int32(_OP_T if b.k_contiguous else _OP_N))
        put(name.TRANSB, ctypes.c_int32(_OP_N if a.k_contiguous else _OP_T))
        epilogue = api.Epilogue[_EPILOGUES[problem.epilogue, problem.has_bias]]
        put(name.EPILOGUE, ctypes.c_uint32(epilogue))
        if problem.fast_accumulation:
            put(name.FAST_ACCUM, ctypes.c_int8(1))
        if problem.has_alpha:
            put(name.POINTER_MODE, ctypes.c_int32(api.PointerMode.DEVICE))
        if problem.has_bias:
            bias_type = _DATA_TYPES[bias_dtype(a.dtype, problem.dtype)]
            put(name.BIAS_DATA_TYPE, ctypes.c_int32(bias_type))
        has_gelu = problem.epilogue in (Epilogue.GELU, Epilogue.DGELU)
        if has_gelu:
            put(name.EPILOGUE_AUX_LD, ctypes.c_int64(problem.n))
        for attribute, mode in (name.A_SCALE_MODE, b.scale_mode), (name.B_SCALE_MODE, a.scale_mode):
            if mode:
                put(attribute, ctypes.c_int32(api.MatmulMatrixScale[mode]))
        # The heuristic reads which pointers there are, and their alignment.
        for attribute, present in (
            (name.A_SCALE_POINTER, b.scaled),
            (name.B_SCALE_POINTER, a.scaled),
            (name.BIAS_POINTER, problem.has_bias),
            (name.EPILOGUE_AUX_POINTER, has_gelu),
            (name.D_SCALE_POINTER, problem.has_d_scale),
            (name.AMAX_D_POINTER, problem.has_amax),
        ):
            if present:
                put(attribute, ctypes.c_void_p(VECTOR_BYTES))

    def __del__(self) -> None:
        self._destroy(self.handle)


def operation_pointers(api: Any, step: Matmul) -> dict[int, Pointer]:
    """By attribute, the addresses that go into the descriptor rather than into the call."""
    name = api.MatmulDescAttribute
    pointers = (
        (name.A_SCALE_POINTER, step.b.scale),
        (name.B_SCALE_POINTER, step.a.scale),
        (name.BIAS_POINTER, step.bias or step.dbias),
        (name.EPILOGUE_AUX_POINTER, step.gelu_input),
        (name.D_SCALE_POINTER, step.d_scale),
        (name.AMAX_D_POINTER, step.amax),
    )
    return {int(attribute): pointer for attribute, pointer in pointers if pointer}
