"""Linear layers and norms on DTensors, as `parallelize_module` and transformers' plans make them.

Each process computes on its own shards, and DTensor does all the communication. This module is
imported at the first DTensor, since PyTorch's own takes seconds.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from te_rtc.torch.distributed import largest
from te_rtc.torch.fp8_module import Fp8Module, dense
from te_rtc.torch.operators import differentiable
from te_rtc.torch.parameters import result_dtype
from te_rtc.training import Float8CurrentScaling, parallel

_linear_shard = differentiable("linear_shard", parallel.linear_shard)
_WHOLE, _SUM = Replicate(), Partial()


class _Axis(NamedTuple):
    """What a linear layer does along one axis of the mesh."""

    x: Placement
    dx: Placement
    dweight: Placement
    y: Placement


def _axis(x: Placement, weight: Placement, ndim: int, transposed: bool) -> _Axis:
    features = Shard(ndim - 1)
    if weight == Shard(int(transposed)):
        return _Axis(_WHOLE, _SUM, weight, features)
    if weight == Shard(int(not transposed)):
        return _Axis(features, features, weight, _SUM)
    if weight != _WHOLE:
        raise ValueError(f"weight has the placement {weight}; use Shard or Replicate")
    rows = _rows_of(x, ndim - 1)
    return _Axis(rows, rows, _WHOLE if rows == _WHOLE else _SUM, rows)


def _rows_of(placement: Placement, leading: int) -> Placement:
    """Keeps a placement that shards one of the leading axes, and replicates any other."""
    return placement if type(placement) is Shard and placement.dim < leading else _WHOLE


def linear(layer: Fp8Module, x: DTensor) -> DTensor:
    (((weight,), biases),) = layer._gemm_parameters()
    _require_dtensors(x, weight=weight, bias=biases[0] if biases else None)
    pairs = zip(x.placements, weight.placements, strict=True)
    of_x, of_dx, of_dweight, of_y = zip(
        *[_axis(*pair, x.ndim, layer.transposed) for pair in pairs], strict=True
    )
    own_x = x.redistribute(placements=of_x).to_local(grad_placements=of_dx)
    own_weight, own_biases = _own(weight, weight.placements, of_dweight), ()
    adds_bias = bool(biases) and _SUM not in of_y  # or else it would be added once for each process
    if adds_bias:
        of_bias = [Shard(0) if each == Shard(x.ndim - 1) else _WHOLE for each in of_y]
        of_dbias = [
            _SUM if dw == _SUM else each for each, dw in zip(of_bias, of_dweight, strict=True)
        ]
        own_biases = (_own(biases[0], of_bias, of_dbias),)  # type: ignore[assignment]

    record, dtype = layer._dense_record(parameters=[((own_weight,), own_biases)]), result_dtype(x)
    if isinstance(layer.recipe, Float8CurrentScaling):
        mesh, (shard,) = x.device_mesh, record.linears
        is_split = [a != _WHOLE or b != _WHOLE for a, b in zip(of_x, of_y, strict=True)]
        x_amax, weight_amax = _amaxes((own_x, own_weight), mesh, is_split).split(1)
        y, port = _linear_shard(own_x, shard._replace(weight_amax=weight_amax), dtype, x_amax)
        y = _MeasuringGradient.apply(y, port, mesh, [each.is_shard() for each in of_y])
    else:
        y = dense(own_x, record, dtype)
    whole = _joined(y, x, of_y, weight.shape[layer.transposed])
    return whole + biases[0].to(dtype) if biases and not adds_bias else whole


def row_by_row(function: Callable[..., Tensor], x: DTensor, gamma: Any, beta: Any) -> DTensor:
    """`function(x, gamma, beta)`, which takes the last axes of x whole, as a norm does."""
    _require_dtensors(x, weight=gamma, bias=beta)
    rows = [_rows_of(each, x.ndim - gamma.ndim) for each in x.placements]
    whole, sums = [_WHOLE] * len(rows), [_WHOLE if each == _WHOLE else _SUM for each in rows]
    own = [None if each is None else _own(each, whole, sums) for each in (gamma, beta)]
    y = function(x.redistribute(placements=rows).to_local(), *own)
    return _joined(y, x, rows, x.shape[-1])


def _require_dtensors(x: DTensor, **parameters: Tensor | None) -> None:
    for name, parameter in parameters.items():
        if parameter is not None and getattr(parameter, "device_mesh", None) != x.device_mesh:
            raise TypeError(
                f"x is a DTensor, but the layer's {name} is not one on the same mesh; give the "
                "layer a parallel style, or give it x.to_local()"
            )


def _own(parameter: DTensor, used: Sequence[Placement], gradient: Sequence[Placement]) -> Tensor:
    """The backward pass redistributes too, so that no parameter is left with a partial gradient."""
    if tuple(used) != parameter.placements or _SUM in gradient:
        parameter = parameter.redistribute(placements=used)
    return parameter.to_local(grad_placements=gradient)


def _joined(y: Tensor, x: DTensor, placements: Sequence[Placement], features: int) -> DTensor:
    like = torch.empty((*x.shape[:-1], features), device="meta")
    return DTensor.from_local(y, x.device_mesh, placements, shape=like.shape, stride=like.stride())


@torch.no_grad()  # type: ignore[untyped-decorator]
def _amaxes(shards: Sequence[Tensor], mesh: Any, is_split: Sequence[bool]) -> Tensor:
    """Of the whole tensors, which the axes of the mesh that are `is_split` divide."""
    own = torch.stack([largest(shard) for shard in shards])
    placements = [Partial("max") if each else _WHOLE for each in is_split]
    # An operator on the result waits for the collective, and gives a plain tensor.
    return DTensor.from_local(own, mesh, placements).full_tensor().clone()


class _MeasuringGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, y: Tensor, port: Tensor, mesh: Any, is_split: list[bool]) -> Tensor:
        ctx.mesh, ctx.is_split = mesh, is_split
        ctx.mark_dirty(y)  # not a view, so that it may be changed in place
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return dy, _amaxes([dy], ctx.mesh, ctx.is_split), None, None
