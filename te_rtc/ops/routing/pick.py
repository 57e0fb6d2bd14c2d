"""Takes the routing weights from the slots to their rows, and their gradient back."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType, float32
from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Launch, Plan, i32
from te_rtc.core.quantizers import Array
from te_rtc.core.record import T
from te_rtc.core.spec import Buffer, HostArray, Spec, ceil_div, require_dtype
from te_rtc.interop.dispatch import call
from te_rtc.ops.gemm.staging import Stage
from te_rtc.ops.glue import Result
from te_rtc.ops.routing.rows import dense, picked
from te_rtc.ops.routing.sort import Routing


def by_row(x: Array, routing: Routing) -> Array:
    """Gives each row its slot's value of x, in float32. A row with no slot gets zero."""
    return call(Pick, (float32,), PickArgs(x, routing.slots)).y


def by_slot(x: Array, routing: Routing, dtype: DType) -> Array:
    """The reverse of `by_row`. A slot with no expert gets zero."""
    return call(Pick, (dtype,), PickArgs(x, routing.rows)).y


class PickArgs(NamedTuple, Generic[T]):
    x: T
    places: T


@dataclass(frozen=True)
class PickConfig:
    """Cfg of cuda_src/routing/pick.cu."""

    input: DType
    output: DType
    threads: int = 256


@dataclass(frozen=True)
class Pick(Operator[PickArgs, Result]):
    dtype: DType

    def outputs(self, args: PickArgs[Buffer]) -> Result[Spec]:
        require_dtype("x", args.x, dtypes.FLOATS)
        return Result(Spec(args.places.shape, self.dtype))

    def reference(self, args: PickArgs[HostArray]) -> Result[HostArray]:
        values = picked(args.x.astype("float32").reshape(-1, 1), args.places)
        return Result(values[..., 0].astype(self.dtype.numpy))

    def plan(self, gpu: Gpu, args: PickArgs[Buffer], out: Result[Buffer]) -> Plan:
        if (count := out.y.size) == 0:
            return Plan()
        stage, config = Stage(gpu), PickConfig(args.x.dtype, self.dtype)
        members = dense(stage, args.x), args.places.pointer, out.y.pointer, i32(count)
        kernel, blocks = Kernel("routing/pick.cu", "pick", config), ceil_div(count, config.threads)
        return stage.plan + Plan((Launch(kernel, blocks, config.threads, members),))
