"""The tensors that hold a frozen weight: how they are made, read, and cut into rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from te_rtc.core.dtypes import e2m1, e4m3
from te_rtc.core.formats.scale_layout import WHOLE_LINE
from te_rtc.core.quantizers import Quantized, Quantizer
from te_rtc.core.spec import Shape
from te_rtc.interop.abstract import Trace
from te_rtc.ops.cast.dequantize import dequantize
from te_rtc.ops.cast.quantize import quantize
from te_rtc.torch.frozen.rounding import E2M1_GRID, E4M3_GRID, crowds_around, rounded_at_random
from te_rtc.training.frozen import STORAGES, format_of_storage, shape_of

_SAMPLE_ROWS = 128


class Parts(NamedTuple):
    """As in te.Quantized, with any leading axes taken as rows. With no `storage`, plain values."""

    storage: str | None
    codes: Tensor
    scales: Tensor | None = None
    amax: Tensor | None = None  # of the whole weight, where the scales are relative to it
    is_cut: bool = False  # whether each row has a copy of its scales, so that any rows stand alone

    @staticmethod
    def nearest(values: Tensor, storage: str, how: Quantizer) -> "Parts":
        """`how` has the storage's layout, but may choose the scales in its own way."""
        if values.is_meta:
            q = quantize(Trace().array(values.dtype, *values.shape), how)
            return _kept(q, storage).map(_on_meta)
        return _kept(quantize(values.contiguous(), how), storage)

    @staticmethod
    def of(values: Tensor, storage: str, how: Quantizer | None = None) -> "Parts":
        """To the nearest, unless `values` are those of a quantized weight plus a small update."""
        how = how or STORAGES[storage]
        # A GPU casts a weight in less time than it takes to get there.
        working = values.cuda() if values.is_cpu and torch.cuda.is_available() else values
        parts = Parts.nearest(working := working.contiguous(), storage, how)
        if not values.is_meta and parts._would_lose_an_update(working):
            if parts._is_packed:
                parts = Parts.nearest(working, storage, how._but(stochastic_rounding=True))
            else:  # every process draws the same bits, so that replicas stay equal
                codes = rounded_at_random(working / parts.cuttable()._factors(), seed=0)
                parts = parts._replace(
                    codes=codes.clamp_(-e4m3.max, e4m3.max).to(parts.codes.dtype)
                )
        return parts.map(lambda part: part.to(values.device))

    def _would_lose_an_update(self, values: Tensor) -> bool:
        """By the first rows. Values that these parts hold exactly have had none."""
        first = self.map_rows(lambda x: x.flatten(0, -2)[:_SAMPLE_ROWS])
        sample = values.flatten(0, -2)[:_SAMPLE_ROWS]
        grid = E2M1_GRID if self._is_packed else E4M3_GRID
        is_close = crowds_around(sample / first._factors(), grid)
        return is_close and not torch.equal(first.values(values.dtype), sample)

    @property
    def shape(self) -> Shape:
        return shape_of(tuple(self.codes.shape), self.storage)

    @property
    def block(self) -> tuple[int, int] | None:
        """The rows and columns under one scale. None if one serves the whole weight."""
        return format_of_storage(self.storage).block if self.storage else None

    @property
    def _is_packed(self) -> bool:
        """Two 4-bit codes to a byte, with FP8 scales that are relative to `amax`."""
        return self.storage is not None and format_of_storage(self.storage).packing > 1

    def map(self, function: Callable[[Tensor], Tensor]) -> "Parts":
        scales, amax = (None if x is None else function(x) for x in (self.scales, self.amax))
        return Parts(self.storage, function(self.codes), scales, amax, self.is_cut)

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "Parts":
        cut = self.cuttable()
        return cut._replace(codes=function(cut.codes), scales=function(cut.scales))

    def as_bytes(self) -> "Parts":
        """For pickle, which cannot read a tensor of FP8 back."""
        return self.map(lambda x: x.view(torch.uint8) if x.itemsize == 1 else x)

    def typed(self) -> "Parts":
        """The reverse of `as_bytes`."""
        if self._is_packed and self.scales is not None:
            return self._replace(scales=self.scales.view(torch.float8_e4m3fn))
        return self._replace(codes=self.codes.view(torch.float8_e4m3fn)) if self.storage else self

    def values(self, dtype: torch.dtype) -> Tensor:
        if self.storage is None:
            return self.codes
        if not self._is_packed and (self.is_cut or _is_abstract(self.codes)):
            return (self.codes.float() * self.cuttable()._factors()).to(dtype)
        if _is_abstract(self.codes) or not self.codes.numel():
            return self.codes.new_empty(self.shape, dtype=dtype)
        _, codes, scales, amax, _ = self.whole()
        return dequantize(
            Quantized(codes, scales, amax=amax, how=STORAGES[self.storage]), dtype=dtype
        )

    def _factors(self) -> Tensor:
        """Of codes that are cut."""
        assert self.scales is not None
        factors = self.scales
        if self.amax is not None:
            factors = factors.float() * (self.amax / (e2m1.max * e4m3.max))
        if self.block is None or self.block[1] == WHOLE_LINE:
            return factors
        return factors.repeat_interleave(self.block[1], -1)[..., : self.shape[-1]]

    def cuttable(self) -> "Parts":
        if self.is_cut or self.scales is None:
            return self
        leading, grid = self.codes.shape[:-1], self.scales
        if self.block is None:
            grid = grid.reshape(1, 1).repeat(leading.numel(), 1)
        elif self.block[0] > 1:
            grid = grid.repeat_interleave(self.block[0], 0)[: leading.numel()]
        return self._replace(scales=grid.reshape(*leading, grid.shape[-1]), is_cut=True)

    def whole(self) -> "Parts":
        """The reverse of `cuttable`, for all the rows. It is made of views."""
        if not self.is_cut or self.scales is None:
            return self
        grid = self.scales.flatten(0, -2)
        grid = grid[:: self.block[0]] if self.block else grid[0, 0]
        return self._replace(scales=grid, is_cut=False)

    def takes(self, other: "Parts") -> bool:
        """Whether `copy_from` can."""
        is_alike = (self.storage, self.shape) == (other.storage, other.shape)
        return is_alike and (self.is_cut or not other.is_cut)

    def copy_from(self, other: "Parts") -> None:
        other = other.cuttable() if self.is_cut else other
        for own, given in zip(self[1:4], other[1:4], strict=True):
            if own is not None and given is not None:
                own.copy_(given.reshape(own.shape))


def _kept(q: Quantized, storage: str) -> Parts:
    parts = Parts(storage, q.data, q.scale_inv)
    return parts._replace(amax=q.amax) if parts._is_packed else parts


def _on_meta(array: Tensor) -> Tensor:
    return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="meta")


def _is_abstract(x: Tensor) -> bool:
    """On the meta device, or one of the compiler's."""
    return bool(x.is_meta or type(x) is not Tensor)
