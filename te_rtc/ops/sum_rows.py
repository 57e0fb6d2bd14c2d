"""The last step of a sum over rows: adds up the partial rows that a kernel has left."""

from dataclasses import dataclass

from te_rtc.core.dtypes import DType, float32
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import Launch, Plan, i64
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import Spec, ceil_div

PARTIAL_SUMS = Pointer("partial_sums")


@dataclass(frozen=True)
class SumRowsConfig:
    """Cfg of cuda_src/common/sum_rows.cu."""

    output: DType
    cols: int
    lanes: int


def sum_rows(rows: int, cols: int, totals: tuple[Pointer, ...], dtype: DType) -> Plan:
    """PARTIAL_SUMS, the scratch, is float32 [rows, len(totals), cols], for one or two totals."""
    width = len(totals) * cols
    # A narrow matrix comes with more rows, and would leave most SMs idle in blocks of 32 columns.
    config = SumRowsConfig(dtype, 8, 32) if width <= 8192 else SumRowsConfig(dtype, 32, 8)
    threads = config.cols * config.lanes
    launch = Launch(
        Kernel("common/sum_rows.cu", "sum_rows", config),
        blocks=max(1, ceil_div(width, config.cols)),
        threads=threads,
        args=(PARTIAL_SUMS, (totals[0], totals[-1]), i64(rows), i64(width), i64(cols)),
        shared_bytes=threads * float32.size,
    )
    return Plan((launch,), {PARTIAL_SUMS.buffer: Spec((rows, width), float32)})
