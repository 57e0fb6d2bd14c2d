"""What every row kernel has in its configuration and its arguments."""

from dataclasses import dataclass
from typing import Literal

from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import Argument, Launch, Plan, i64
from te_rtc.core.spec import VECTOR_BYTES, ceil_div
from te_rtc.ops.matrix import Axis, Matrix, axes_argument


@dataclass(frozen=True)
class RowJob:
    """What decides how rows are cut."""

    kernel: Literal["cast", "norm_forward", "norm_backward", "softmax_forward", "softmax_backward"]
    inputs: tuple[Matrix, ...]  # read once
    others: tuple[Matrix, ...]  # outputs, weights and masks
    least_width: int = 1  # adjacent columns that must be in one warp
    causal: bool = False  # and unmasked
    weights: int = 0  # how many of `others`, at the front, a forward norm reads for every row

    @property
    def cols(self) -> int:
        return self.inputs[0].cols

    @property
    def vector(self) -> int:
        """The most elements that one access can take from every matrix."""
        matrices = self.inputs + self.others
        widest = VECTOR_BYTES // max(2, *(matrix.dtype.size for matrix in matrices))
        for vector in (widest, 4):
            if all(
                m.has_contiguous_rows and m.row_align >= vector * m.dtype.size for m in matrices
            ):
                return vector
        return 1


@dataclass(frozen=True)
class RowConfig:
    """The members of Cfg that cuda_src/row reads. Each kernel adds its own."""

    cols: int  # 0 where the width comes at run time
    least_cols: int  # of the widths that the kernel serves
    vector: int
    lanes: int
    chunks: int
    rows: int
    cluster: int
    rank: int  # the most axes that make an input's rows
    skews: bool
    strided: bool
    keeps_weights: bool
    stages: int
    min_blocks: int
    shared_bytes: int

    def groups(self, rows: int) -> int:
        return ceil_div(rows, self.rows)

    def launch(self, source: str, name: str, clusters: int, args: tuple[Argument, ...]) -> Plan:
        kernel, threads = Kernel(source, name, self), self.lanes * self.rows
        blocks = max(1, clusters) * self.cluster
        return Plan((Launch(kernel, blocks, threads, args, self.shared_bytes, self.cluster),))


def operand(matrix: Matrix | None, rank: int) -> Argument:
    """An Operand<T, rank> of cuda_src/row/row.cuh."""
    if matrix is None:
        return None, axes_argument((Axis(1, 0),), rank), i64(0)
    return matrix.pointer, axes_argument(matrix.row_axes, rank), i64(matrix.col_axes[0].stride)
