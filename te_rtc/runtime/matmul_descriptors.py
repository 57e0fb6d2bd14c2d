"""A Matmul step in cuBLASLt's terms.

cuBLASLt is column-major, so it sees a row-major d = a @ b.T as d.T = b @ a.T: its A is our b, its B
is our a, and its m is our n.
"""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

from te_rtc.core import dtypes
from te_rtc.core.matmul import (
    MXFP8_BLOCK,
    ROW_BLOCK,
    SQUARE_BLOCK,
    Epilogue,
    Factor,
    Matmul,
    bias_dtype,
)

# cudaDataType_t, cublasComputeType_t and cublasOperation_t, which the cuBLASLt binding lacks.
_DATA_TYPES = {
    dtypes.float32: 0,
    dtypes.float16: 2,
    dtypes.bfloat16: 14,
    dtypes.e4m3: 28,
    dtypes.e5m2: 29,
}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_OP_N, _OP_T = 0, 1

_SCALE_MODES = {MXFP8_BLOCK: "VEC32_UE8M0", ROW_BLOCK: "VEC128_32F", SQUARE_BLOCK: "BLK128x128_32F"}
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


class Descriptors:
    """They are freed with this object. `api` is the module nvmath.bindings.cublasLt."""

    def __init__(self, api: Any, step: Matmul) -> None:
        self._api, self._batch = api, step.batch
        compute = _COMPUTE_32F_FAST_TF32 if step.a.dtype is dtypes.float32 else _COMPUTE_32F
        self.operation = self._own(
            api.matmul_desc_create(compute, _DATA_TYPES[dtypes.float32]), api.matmul_desc_destroy
        )
        bias_type, vector = bias_dtype(step.a.dtype, step.dtype), step.bias or step.dbias
        self.a = self._factor(step.a, step.m, step.k)
        self.b = self._factor(step.b, step.n, step.k)
        dense = step.n, step.m, step.n, step.m * step.n
        self.d = self._layout(step.dtype, *dense)
        # Beside an FP8 result there is no C, but its type selects the kernel.
        self.c = self._layout(bias_type, *dense) if step.dtype in dtypes.FP8 else self.d

        name = api.MatmulDescAttribute
        self.set(name.TRANSA, ctypes.c_int32(_OP_T if step.b.k_contiguous else _OP_N))
        self.set(name.TRANSB, ctypes.c_int32(_OP_N if step.a.k_contiguous else _OP_T))
        epilogue = api.Epilogue[_EPILOGUES[step.epilogue, vector is not None]]
        self.set(name.EPILOGUE, ctypes.c_uint32(epilogue))
        if step.fast_accumulation:
            self.set(name.FAST_ACCUM, ctypes.c_int8(1))
        if step.alpha:
            self.set(name.POINTER_MODE, ctypes.c_int32(api.PointerMode.DEVICE))
        if vector:
            self.set(name.BIAS_DATA_TYPE, ctypes.c_int32(_DATA_TYPES[bias_type]))
        if step.gelu_input:
            self.set(name.EPILOGUE_AUX_LD, ctypes.c_int64(step.n))
        for mode, block in (name.A_SCALE_MODE, step.b.block), (name.B_SCALE_MODE, step.a.block):
            if block:
                self.set(mode, ctypes.c_int32(api.MatmulMatrixScale[_SCALE_MODES[block]]))

        pointers = (
            (name.A_SCALE_POINTER, step.b.scale),
            (name.B_SCALE_POINTER, step.a.scale),
            (name.BIAS_POINTER, vector),
            (name.EPILOGUE_AUX_POINTER, step.gelu_input),
            (name.D_SCALE_POINTER, step.d_scale),
            (name.AMAX_D_POINTER, step.amax),
        )
        # The addresses that go into the descriptor rather than into the call.
        self.pointers = {int(attribute): pointer for attribute, pointer in pointers if pointer}

    def set(self, attribute: int, value: Any) -> None:
        set_attribute(self._api.matmul_desc_set_attribute, self.operation, attribute, value)

    def _own(self, descriptor: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, descriptor).atexit = False  # exit handlers may yet run us
        return descriptor

    def _layout(
        self, dtype: dtypes.DType, contiguous: int, strided: int, pitch: int, batch_stride: int
    ) -> int:
        api = self._api
        layout = api.matrix_layout_create(_DATA_TYPES[dtype], contiguous, strided, pitch)
        self._own(layout, api.matrix_layout_destroy)
        if self._batch > 1:
            name, setter = api.MatrixLayoutAttribute, api.matrix_layout_set_attribute
            set_attribute(setter, layout, name.BATCH_COUNT, ctypes.c_int32(self._batch))
            set_attribute(setter, layout, name.STRIDED_BATCH_OFFSET, ctypes.c_int64(batch_stride))
        return int(layout)

    def _factor(self, factor: Factor, rows: int, k: int) -> int:
        contiguous, strided = (k, rows) if factor.k_contiguous else (rows, k)
        return self._layout(factor.dtype, contiguous, strided, factor.pitch, factor.batch_stride)
