"""A frozen weight that is stored quantized, and that other code sees as an ordinary tensor.

It has the original's shape and dtype. te_rtc's layers read its parts, and any other operation gets
its dequantized values. No write is ever rounded: one whose values the storage cannot hold, as when
an adapter is merged, thaws the weight, which then keeps plain values.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from te_rtc.interop import torch_private
from te_rtc.torch.frozen.parts import Parts

_VERSION = 1  # of the arguments of `_restore`, which pickles store
_TENSORS = "codes", "scales", "amax_of_all"
_THAWED = (
    "a weight that was stored quantized has been changed or replaced, so it takes its full size "
    "again; convert(model, frozen=...) quantizes it once more"
)
_UNWRITABLE = (
    "this is a view or a shard of a weight that is stored quantized, and it cannot hold these "
    "values; write to the whole parameter, or give load_state_dict tensors of their own"
)
_UNTRAINABLE = (
    "requires_grad is True, but this weight is stored quantized and cannot train; leave it "
    "trainable when you call convert, or call te_rtc.torch.unconvert first. Under FSDP2, "
    "freeze the layers of quantized_model_init, or build them outside it"
)


class FrozenWeight(Tensor):  # type: ignore[misc]
    """Make one with `of` or `from_parts`. The constructor is nn.Parameter's, for accelerate."""

    __torch_function__ = torch_private.no_torch_function

    # The fields of Parts. The compiler finds tensors only in attributes.
    storage_name: str | None
    codes: Tensor
    scales: Any  # None once it has thawed
    amax_of_all: Tensor | None
    is_cut: bool
    is_copy: bool  # it stands for a view but shares no memory, so a write would be lost
    is_alias = False  # it shares another's parts, which thawing would leave behind
    _owner: "FrozenWeight | None" = None  # whose `data` it is
    _exposed: Tensor | None = None  # the values at its `data_ptr`

    def __new__(cls, weight: Tensor, requires_grad: bool = False) -> "FrozenWeight":
        if not isinstance(weight, FrozenWeight):
            warnings.warn(_THAWED, stacklevel=2)
        return nn.Parameter(weight, requires_grad)  # type: ignore[no-any-return]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def of(values: Tensor, storage: str) -> "FrozenWeight":
        """`storage` is a key of training.frozen.STORAGES."""
        return FrozenWeight.from_parts(Parts.of(plain(values).detach(), storage), values.dtype)

    @classmethod
    def from_parts(
        cls, parts: Parts, dtype: torch.dtype, is_copy: bool = False, shape: Any = None
    ) -> "FrozenWeight":
        strides = None if parts.storage else parts.codes.stride()
        weight: FrozenWeight = torch_private.wrapper_tensor(
            cls, shape or parts.shape, strides, dtype, parts.codes.device
        )
        weight._hold(parts)
        weight.is_copy = is_copy
        return weight

    def _hold(self, parts: Parts) -> None:
        self.storage_name, self.codes, self.scales, self.amax_of_all, self.is_cut = parts

    @property
    def parts(self) -> Parts:
        return Parts(self.storage_name, self.codes, self.scales, self.amax_of_all, self.is_cut)

    def _alias(self, parts: Parts, shape: Any = None) -> "FrozenWeight":
        """Rows cut from a whole weight have copies of its scales."""
        is_copy = self.is_copy or parts.is_cut != self.is_cut
        with torch.inference_mode(self.is_inference()):  # or it could not be a view
            alias = self.from_parts(parts, self.dtype, is_copy, shape)
        alias.is_alias = True
        return alias

    def dequantize(self) -> Tensor:
        values = self.parts.values(self.dtype)
        return values if values.shape == self.shape else values.view(self.shape)

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """Of a view it is a copy, and a plain one, whose memory a scatter can read."""
        return self.dequantize().contiguous(*args, **kwargs) if self.is_copy else self

    def numpy(self, **options: Any) -> Any:
        return self.dequantize().numpy(**options)

    def data_ptr(self) -> int:
        """A parameter has no memory of values. An entry of a state dict makes some, to be saved."""
        if isinstance(self, nn.Parameter):
            return 0
        values = self.dequantize()
        self._exposed = values if self._exposed is None else self._exposed.copy_(values)
        return self._exposed.data_ptr()  # type: ignore[no-any-return]

    def storage(self) -> Any:
        """By which safetensors and transformers find tied weights."""
        return (self.codes if self._exposed is None else self._exposed).untyped_storage()

    def _draft(self) -> Tensor:
        """Its values, to be changed and then given to `_write`."""
        return self.dequantize().clone() if self.is_copy else self.dequantize()

    def _write(self, values: Tensor) -> None:
        own = self.parts
        if isinstance(values, FrozenWeight) and own.takes(values.parts) and not self.is_copy:
            return own.copy_from(values.parts)
        values = plain(values).detach().to(self.device, self.dtype).expand(self.shape)
        if own.storage is None and not self.is_copy:
            return own.copy_from(Parts(None, values))
        if self.is_meta or torch.equal(self.dequantize(), values):
            return None
        fresh = self._parts_for(values)
        if fresh.storage:
            return own.copy_from(fresh)
        owner = self if self._owner is None or self._owner.codes is not own.codes else self._owner
        is_parameter = isinstance(owner, nn.Parameter)
        if self.is_copy or own.is_cut or (owner.is_alias and not is_parameter):
            raise RuntimeError(_UNWRITABLE)
        if is_parameter:
            warnings.warn(_THAWED, stacklevel=1)
        owner._hold(fresh)
        return self._hold(fresh)

    def _parts_for(self, values: Tensor) -> Parts:
        """New ones that hold `values` exactly: in its own storage if that can, and else plain."""
        with torch.inference_mode(self.is_inference()), torch.no_grad():
            if self.storage_name and not self.is_cut:
                fresh = Parts.of(values, self.storage_name)
                if values.is_meta or torch.equal(fresh.values(values.dtype), values):
                    return fresh
            return Parts(None, values.clone(memory_format=torch.contiguous_format))

    def __setitem__(self, index: Any, value: Any) -> None:
        values = self._draft()
        values[index] = value
        self._write(values)

    @property
    def data(self) -> "FrozenWeight":
        """An alias through which a write can thaw the weight, as PEFT's merge does."""
        alias = self._alias(self.parts, self.shape)
        alias._owner = self
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        self._assign(values)

    def _assign(self, values: Tensor) -> None:
        if not isinstance(values, FrozenWeight) or values.is_copy:
            parts = self._parts_for(plain(values).detach())
            if self.storage_name and not parts.storage:
                warnings.warn(_THAWED, stacklevel=2)
            values = self.from_parts(parts, values.dtype)
        Tensor.data.__set__(self, values)
        self._hold(values.parts)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if requires_grad:
            raise RuntimeError(_UNTRAINABLE)

    def requires_grad_(self, requires_grad: bool = True) -> "FrozenWeight":
        self.requires_grad = requires_grad
        return self

    def __repr__(self) -> str:
        kept = f"{self.storage_name} scales" if self.storage_name else "thawed"
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype}, {self.device}, {kept})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.clone()
        return memo.setdefault(
            id(self), FrozenWeight(twin) if isinstance(self, nn.Parameter) else twin
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        parts = self.parts.as_bytes()
        return _restore, (_VERSION, self.dtype, isinstance(self, nn.Parameter), *parts)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in _TENSORS if getattr(self, name) is not None]
        return names, (self.storage_name, self.is_cut, self.dtype, self.is_copy)

    @classmethod
    def __tensor_unflatten__(cls, tensors: Any, rest: Any, shape: Any, _: Any) -> "FrozenWeight":
        storage, is_cut, dtype, is_copy = rest
        codes, scales, amax = map(tensors.get, _TENSORS)
        parts = Parts(storage, codes, scales, amax, is_cut)
        return cls.from_parts(parts, dtype, is_copy, shape)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        from te_rtc.torch.frozen.operators import dispatch  # which imports this module

        return dispatch(func, args, kwargs or {})

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor, ...], Parts | None]:
        """FSDP pads only inputs of the shard's own shape, so uneven shards travel as values."""
        if size[0] % mesh.size() == 0:
            return to_gather(self.parts.cuttable(), mesh)
        values = self.dequantize().to(policy.param_dtype or self.dtype)
        padding = values.new_zeros(-(-size[0] // mesh.size()) - len(values), *size[1:])
        return (torch.cat([values, padding]),), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor, ...], own: Parts | None, dtype: torch.dtype, out: Any = None
    ) -> tuple[Tensor, tuple[()]] | None:
        if own is None:
            return (gathered[0], ()) if out is None else None
        return FrozenWeight.from_gathered(gathered, own, dtype, out)

    @classmethod
    def from_gathered(
        cls, gathered: tuple[Tensor, ...], own: Parts, dtype: torch.dtype, out: Any = None
    ) -> tuple[Tensor, tuple[()]] | None:
        """It is made of views of `gathered`, whose memory FSDP frees and fills again for `out`."""
        parts = own._replace(codes=gathered[0], scales=(*gathered, own.scales)[1]).whole()
        if out is None:
            return cls.from_parts(parts, dtype), ()
        out._hold(parts)
        return None


def to_gather(shard: Parts, mesh: Any) -> tuple[tuple[Tensor, ...], Parts]:
    """The tensors that travel, and what stays. FSDP takes only one tensor from a lone process."""
    travels = mesh.size() > 1 and not (shard.storage and shard.block is None)
    return (shard.codes, shard.scales) if travels else (shard.codes,), shard


class GatheredWeight(FrozenWeight):
    """What FSDP2 has gathered in FP8 of a weight that may train."""

    requires_grad = Tensor.requires_grad
    requires_grad_ = Tensor.requires_grad_
    data = Tensor.data


def plain(x: Tensor) -> Tensor:
    return x.dequantize() if isinstance(x, FrozenWeight) else x


def _restore(version: int, dtype: torch.dtype, is_parameter: bool, *parts: Any) -> FrozenWeight:
    if version != _VERSION:
        raise ValueError(
            f"a frozen weight has version {version}, and this te_rtc reads {_VERSION}; upgrade it"
        )
    weight = FrozenWeight.from_parts(Parts(*parts).typed(), dtype)
    return FrozenWeight(weight) if is_parameter else weight


torch.serialization.add_safe_globals([_restore])
