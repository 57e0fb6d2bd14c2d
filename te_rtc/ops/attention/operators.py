"""The forward and the backward operator. Both describe a call as a `Problem`, and pass it on."""

import math
from dataclasses import dataclass, replace
from typing import Self

from te_rtc.core import dtypes, flat
from te_rtc.core.errors import require_bool, require_choice, require_int, require_number
from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Plan
from te_rtc.core.sharding import ShardingRule
from te_rtc.core.spec import Buffer, HostArray, Spec, require_dtype, require_shape
from te_rtc.ops.attention import checks, reference
from te_rtc.ops.attention.layout import LAYOUTS, require_layout
from te_rtc.ops.attention.paths import Path, backward_path, forward_path
from te_rtc.ops.attention.plan import plan_backward, plan_forward
from te_rtc.ops.attention.problem import (
    MAX_SOFTCAP,
    MAX_TOKENS,
    Gradients,
    Problem,
    has_long_sums,
    lse_shape,
)
from te_rtc.ops.attention.records import (
    AttentionArgs,
    AttentionBackwardArgs,
    AttentionGradientsWithSinks,
    AttentionOutputs,
)


@dataclass(frozen=True)
class _Attention:
    layout: str = "bshd"
    scale: float | None = None
    causal: str | None = None
    left: int = -1
    right: int = -1
    bias_type: str = "post_scale"
    alibi: bool = False
    dropout: float = 0.0
    softcap: float | None = None

    def __post_init__(self) -> None:
        require_layout(self.layout)
        if self.scale is not None:
            require_number("scale", self.scale, -dtypes.float32.max, dtypes.float32.max)
        require_choice("causal", self.causal, (None, "top_left", "bottom_right"))
        for name, bound in (("window[0]", self.left), ("window[1]", self.right)):
            require_int(name, bound)
            if bound < -1:
                raise ValueError(f"{name} is {bound}; use a number of keys, or -1 for all")
        require_choice("bias_type", self.bias_type, ("post_scale", "pre_scale"))
        require_bool("alibi", self.alibi)
        require_number("dropout", self.dropout)
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout is {self.dropout!r}; use a number in [0, 1)")
        if self.softcap is not None:
            require_number("softcap", self.softcap, 1 / MAX_SOFTCAP, MAX_SOFTCAP)
            if abs(self.scale or 1) / self.softcap > dtypes.float32.max:
                raise ValueError(
                    f"softcap is {self.softcap!r}; use one that leaves scale / softcap in float32"
                )

    def _forward_outputs(self, args: AttentionArgs[Buffer]) -> AttentionOutputs[Spec]:
        """After the checks that both passes make."""
        q, k, v = checks.check_qkv(self.layout, args)
        sequences = checks.count_sequences(q, k, args)
        if args.bias:
            checks.check_bias(args.bias, q, k, sequences)
        if args.sinks:
            checks.check_sinks(args.sinks, q)
        checks.check_rng_state(args.rng_state, self.dropout)
        batch, tokens, heads, _ = q.shape
        o = Spec(LAYOUTS[self.layout].o.shape(batch, tokens, heads, v.dim), q.dtype)
        lse = Spec(lse_shape(q), dtypes.float32)
        return AttentionOutputs(
            o,
            lse,
            lse_terms=Spec((*lse.shape, 2), lse.dtype),
            o_low=o if has_long_sums(q, k, sequences) else None,
            saved_rng_state=args.rng_state if self.dropout else None,
        )

    def problem(self, args: AttentionArgs[Buffer], out: AttentionOutputs[Buffer]) -> Problem:
        layout = LAYOUTS[self.layout]
        q, k, v = layout.heads(args.q, args.k, args.v)
        sequences = checks.count_sequences(q, k, args)
        left, right = (n if n < MAX_TOKENS else -1 for n in (self.left, self.right))
        return Problem(
            q,
            k,
            v,
            o=layout.o.heads(out.o),
            o_low=layout.o.heads(out.o_low) if out.o_low else None,
            sequences=sequences,
            scale=int(q.dim) ** -0.5 if self.scale is None else float(self.scale),
            window=(left, 0 if self.causal else right),
            bottom_right=self.causal == "bottom_right",
            bias=checks.check_bias(args.bias, q, k, sequences) if args.bias else None,
            scales_bias=self.bias_type == "pre_scale",
            alibi=self.alibi,
            softcap=self.softcap and float(self.softcap),
            dropout=float(self.dropout),
            inputs=args if self.dropout else args._replace(rng_state=None),
            outputs=out,
        )

    def _sharding_rules(
        self,
        args: AttentionArgs[Buffer],
        out: AttentionOutputs[Buffer],
        do: Buffer | None = None,
        dlse: Buffer | None = None,
        grads: AttentionGradientsWithSinks[Buffer] | None = None,
    ) -> list[ShardingRule]:
        """Along the batch and the heads, unless a sequence's or a head's number matters."""
        if self.dropout:
            return []
        layout = LAYOUTS[self.layout]
        dq, dk, dv, dbias, dsinks = grads or (None,) * 5
        groups = (
            (layout.q.axes, args.q, dq),
            (layout.k.axes, args.k, dk),
            (layout.v.axes, args.v, dv),
            (layout.o.axes, out.o, out.o_low, do),
            ("th" if layout.q.ragged else "bhs", out.lse, out.lse_terms, dlse),
        )
        spelled = [(x, letters) for letters, *buffers in groups for x in buffers if x]
        has_lengths = args.cu_seqlens_q or args.cu_seqlens_kv
        rules = []
        for letter in "b" * (not has_lengths) + "h" * (not self.alibi):
            divided = [(x, letters.index(letter)) for x, letters in spelled]
            extent = args.q.shape[layout.q.axes.index(letter)]
            for bias in filter(None, (args.bias, dbias)):
                axis = "bhqk"[4 - bias.ndim :].find(letter)
                if axis >= 0 and bias.shape[axis] == extent:
                    divided.append((bias, axis))
            divided += [(x, 0) for x in (args.sinks, dsinks) if x and letter == "h"]
            axes = {x.name: axis for x, axis in divided}
            pieces = math.gcd(*(x.shape[axis] for x, axis in divided))
            sums = tuple(x.name for x in (dbias, dsinks) if x and x.name not in axes)
            rules.append(ShardingRule(axes, pieces, sums))
        return rules


@dataclass(frozen=True)
class AttentionForward(_Attention, Operator[AttentionArgs, AttentionOutputs]):
    save: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_bool("save", self.save)

    def outputs(self, args: AttentionArgs[Buffer]) -> AttentionOutputs[Spec]:
        outputs = self._forward_outputs(args)
        return outputs if self.save else AttentionOutputs(outputs.o)

    def reference(self, args: AttentionArgs[HostArray]) -> AttentionOutputs[HostArray]:
        problem = self.problem(*flat.records_of(self, args))
        return reference.forward(problem, LAYOUTS[self.layout], args)

    def plan(self, gpu: Gpu, args: AttentionArgs[Buffer], out: AttentionOutputs[Buffer]) -> Plan:
        return plan_forward(gpu, self.problem(args, out))

    def paths(
        self, gpu: Gpu, args: AttentionArgs[Buffer], out: AttentionOutputs[Buffer]
    ) -> tuple[Path, Path]:
        """Of this pass, and of the backward pass of a `do` that is laid out like o."""
        problem = self.problem(args, out)
        return forward_path(gpu, problem), backward_path(gpu, problem, problem.o)

    def sharding_rules(
        self, args: AttentionArgs[Buffer], out: AttentionOutputs[Buffer]
    ) -> list[ShardingRule]:
        return self._sharding_rules(args, out)

    def pruned(self, read: AttentionOutputs[bool]) -> Self:
        return self if any(read[1:]) else replace(self, save=False)


@dataclass(frozen=True)
class AttentionBackward(_Attention, Operator[AttentionBackwardArgs, AttentionGradientsWithSinks]):
    deterministic: bool = False
    dbias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_bool("deterministic", self.deterministic)
        require_bool("dbias", self.dbias)

    def outputs(self, args: AttentionBackwardArgs[Buffer]) -> AttentionGradientsWithSinks[Spec]:
        do, inputs, saved, dlse = args
        forward = self._forward_outputs(inputs)
        if saved.lse is None:
            raise TypeError("saved.lse is of type NoneType; use the array that te.attention gave")
        for label, given, like in (
            ("o", saved.o, forward.o),
            ("do", do, forward.o),
            ("dlse", dlse, forward.lse),
            ("saved.lse", saved.lse, forward.lse),
            ("saved.lse_terms", saved.lse_terms, forward.lse_terms),
            ("saved.o_low", saved.o_low, forward.o),
        ):
            if given and like:
                require_dtype(label, given, (like.dtype,))
                require_shape(label, given, like.shape, "this call")
        for lse in filter(None, (saved.lse, saved.lse_terms)):
            checks.require_contiguous(f"saved.{lse.name}", lse)
        dbias = inputs.bias if self.dbias else None
        return AttentionGradientsWithSinks(inputs.q, inputs.k, inputs.v, dbias, inputs.sinks)

    def reference(
        self, args: AttentionBackwardArgs[HostArray]
    ) -> AttentionGradientsWithSinks[HostArray]:
        buffers, out = flat.records_of(self, args)
        problem = self.problem(buffers.inputs, buffers.outputs)
        return reference.backward(problem, LAYOUTS[self.layout], args, out)

    def plan(
        self,
        gpu: Gpu,
        args: AttentionBackwardArgs[Buffer],
        out: AttentionGradientsWithSinks[Buffer],
    ) -> Plan:
        layout = LAYOUTS[self.layout]
        dq, dk, dv = layout.heads(out.dq, out.dk, out.dv)
        do = layout.o.heads(args.do)
        gradients = Gradients(do, args.dlse, dq, dk, dv, out, self.deterministic)
        return plan_backward(gpu, self.problem(args.inputs, args.outputs), gradients)

    def sharding_rules(
        self, args: AttentionBackwardArgs[Buffer], out: AttentionGradientsWithSinks[Buffer]
    ) -> list[ShardingRule]:
        return self._sharding_rules(args.inputs, args.outputs, args.do, args.dlse, out)

    def pruned(self, read: AttentionGradientsWithSinks[bool]) -> Self:
        return self if read.dbias else replace(self, dbias=False)
