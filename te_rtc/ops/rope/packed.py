"""RoPE's gradients for q and k, written beside v's as the gradient of one QKV GEMM's result."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Plan
from te_rtc.core.record import T
from te_rtc.core.spec import Buffer, HostArray, Spec, common_align, require_dtype, require_shape
from te_rtc.ops.matrix import as_matrix
from te_rtc.ops.rope.operators import RopeBackward, RopeBackwardArgs, RopeGradients
from te_rtc.ops.tile import copy


class PackedRopeArgs(NamedTuple, Generic[T]):
    q: RopeBackwardArgs[T]
    k: RopeBackwardArgs[T]
    dv: T


class PackedRopeGradients(NamedTuple, Generic[T]):
    dqkv: T  # [batch, tokens, all heads * dim]
    dq_gamma: T | None
    dk_gamma: T | None


@dataclass(frozen=True)
class PackedRopeBackward(Operator[PackedRopeArgs, PackedRopeGradients]):
    """Writes all three gradients into one array, so that nothing joins them later.

    The layout must be "bshd".
    """

    of_q: RopeBackward
    of_k: RopeBackward

    def outputs(self, args: PackedRopeArgs[Buffer]) -> PackedRopeGradients[Spec]:
        (dq, dq_gamma), (dk, dk_gamma) = self.of_q.outputs(args.q), self.of_k.outputs(args.k)
        batch, tokens, heads, dim = dq.shape
        for other in args.k.dy, args.dv:
            require_dtype(other.name, other, (dq.dtype,))
            require_shape(other.name, other, (batch, tokens, dk.shape[2], dim), "q's gradient")
        dqkv = Spec((batch, tokens, (heads + 2 * dk.shape[2]) * dim), dq.dtype)
        return PackedRopeGradients(dqkv, dq_gamma, dk_gamma)

    def reference(self, args: PackedRopeArgs[HostArray]) -> PackedRopeGradients[HostArray]:
        (dq, dq_gamma), (dk, dk_gamma) = self.of_q.reference(args.q), self.of_k.reference(args.k)
        joined = np.concatenate((dq, dk, args.dv), 2)
        batch, tokens, heads, dim = joined.shape
        return PackedRopeGradients(joined.reshape(batch, tokens, heads * dim), dq_gamma, dk_gamma)

    def plan(
        self, gpu: Gpu, args: PackedRopeArgs[Buffer], out: PackedRopeGradients[Buffer]
    ) -> Plan:
        whole, plan, start = out.dqkv, Plan(), 0
        turned = (self.of_q, args.q, out.dq_gamma), (self.of_k, args.k, out.dk_gamma)
        for operator, part, dgamma in turned:
            *_, heads, dim = shape = part.dy.shape
            strides, offset = (*whole.strides[:2], dim, 1), start * whole.dtype.size
            align = common_align(whole.align, offset)
            dx = Buffer(shape, whole.dtype, strides, align, name=whole.name)
            plan += operator.plan_into(gpu, part, RopeGradients(dx, dgamma), offset)
            start += heads * dim
        dv = as_matrix(args.dv, 2)
        return plan + copy(gpu, dv, as_matrix(whole).T.sliced(start, dv.cols).T)
