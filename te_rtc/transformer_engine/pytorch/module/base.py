"""What makes a layer Transformer Engine's: its `_extra_state`, and that it follows autocast."""

import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn

from te_rtc.interop import torch_private
from te_rtc.torch import checkpoints, parents, scaling
from te_rtc.torch.fp8_module import Parts, dense
from te_rtc.torch.frozen.layers import as_arguments
from te_rtc.torch.linear import GemmLayer
from te_rtc.torch.norms import normalize
from te_rtc.torch.parameters import result_dtype
from te_rtc.training import DelayedScaling, Recipe
from te_rtc.training.layers import Dense, ScalingState
from te_rtc.training.linear import Linear
from te_rtc.transformer_engine.pytorch.blocks import clock, innermost, is_recomputing
from te_rtc.transformer_engine.pytorch.module.main_grads import join_sums, main_grad_of
from te_rtc.transformer_engine.pytorch.module.quantized_weights import initializing
from te_rtc.transformer_engine.pytorch.parallel import (
    TensorParallel,
    keeping_marks,
    mark_partial,
    mark_split,
    marks_of,
    restore_marks,
)

_EXTRA_STATE = "_extra_state"
_PICKLE = 0x80  # the first byte of Transformer Engine's own state; that of ours is its version

# A compiled graph would not know that the backward pass writes to main_grad.
_dense_eagerly = torch_private.hidden_from_compiler(dense)


class Module(nn.Module):  # type: ignore[misc]
    _tp = TensorParallel()

    @property
    def tp_size(self) -> int:
        return self._tp.size

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        layers = [layer for layer in self.modules() if "_tp" in vars(layer)]
        for layer, settings in [(layer, layer._tp.with_group(tp_group)) for layer in layers]:
            layer._tp = settings

    def set_context_parallel_group(self, cp_group: Any, *_: Any, **__: Any) -> None:
        """The other arguments choose only how Transformer Engine communicates."""
        for child in self.children():
            if isinstance(child, Module):
                child.set_context_parallel_group(cp_group)

    def _apply(self, *args: Any, **options: Any) -> Self:
        with keeping_marks(self):
            return super()._apply(*args, **options)  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_marks": marks_of(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        restore_marks(self, self.__dict__.pop("_marks", {}))


class Leaf(Module):
    """Its state dict has `_extra_state`, which a loaded one may lack."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        pass

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *others: Any,
    ) -> None:
        key = prefix + _EXTRA_STATE
        self.set_extra_state(state_dict.pop(key, None))
        with keeping_marks(self):
            super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *others)
        missing[:] = [each for each in missing if each != key]


class GemmModule(Leaf, GemmLayer):
    """`recipe` is that of its last FP8 pass, so that its scales outlast a pass without FP8."""

    fp8 = False  # whether its last pass was under an enabled autocast
    save_original_input = False
    return_layernorm_output = False
    return_layernorm_output_gathered = False
    rng_tracker_name: str | None = None
    _gathers = _reduces = False  # whether a collective comes before its GEMMs, and after them
    _updates = -1  # autocast's count when the scales last advanced
    _loaded: Tensor | None = None  # scales from a checkpoint, until the layer has a recipe for them

    def _configure(self, return_bias: bool, fuse_wgrad_accumulation: bool) -> None:
        if fuse_wgrad_accumulation and len(self._init_methods) > self._gemms:
            raise ValueError(
                "fuse_wgrad_accumulation is True, but the weight is in parts; leave "
                "parameters_split out, or use fuse_qkv_params=True"
            )
        self.return_bias, self.fuse_wgrad_accumulation = return_bias, fuse_wgrad_accumulation
        self.use_bias = self._each("bias")[0] is not None
        parents.inform_future_parents()  # DDP wraps the model before its first autocast

    def _parallelize(self, *modes: str | None) -> None:
        """The `parallel_mode` of each GEMM, whose parameters already have their shards' sizes."""
        if self._tp.size == 1:
            return
        self._gathers, self._reduces = modes[0] == "column", modes[-1] == "row"
        for mode, (weights, biases) in zip(modes, self._gemm_parameters(), strict=True):
            for parameter in (*weights, *biases) if mode == "column" else ():
                mark_split(parameter, 0)
            for weight in weights if mode == "row" else ():
                mark_split(weight, 1)
        if self._tp.splits_sequence:
            mark_partial(*(p for p in self.parameters() if "partition_dim" not in vars(p)))

    def reset_parameters(self) -> None:
        with self._tp.own_generator(self.rng_tracker_name), initializing(self):
            super().reset_parameters()

    def _begin(self, is_first_microbatch: bool | None) -> None:
        """Takes up the recipe of this pass, and the weights' casts."""
        block, recomputing = innermost(), is_recomputing()
        recipe = block.recipe
        if block.binds_recomputation or not recomputing:
            if recipe is not None and recipe is not self._recipe:
                self._take_up(recipe)
            if self.fp8 != (recipe is not None):
                self.fp8 = recipe is not None
        if is_first_microbatch is not None or self._casts:
            self._begin_microbatch(is_first_microbatch, recomputing)

    @torch_private.hidden_from_compiler
    def _take_up(self, recipe: Recipe) -> None:
        if recipe != self._recipe:
            self._adopt(recipe, self._device())
        self._restore()
        self._recipe = recipe  # it may be an equal one, and the next pass asks for identity

    def _device(self) -> torch.device:
        """Under FullyShardedDataParallel or DataParallel, `parameters()` may give nothing."""
        return self._each("weight")[0].device

    @torch_private.hidden_from_compiler
    def _begin_microbatch(self, is_first: bool | None, recomputing: bool) -> None:
        if is_first is None or (is_first and not recomputing):
            self._casts.clear()
        if is_first is not None and self.fp8 and not self._casts:
            with torch.inference_mode(False), torch.no_grad():  # a training pass may reuse them
                self._cast_weights()

    def _dense(self, x: Tensor, layer: Dense, dtype: torch.dtype) -> Any:
        return (_dense_eagerly if self.fuse_wgrad_accumulation else dense)(x, layer, dtype)

    def _end(self, y: Tensor, is_first_microbatch: bool | None) -> None:
        if self.fuse_wgrad_accumulation:
            join_sums(y, self._each("weight"), is_first_microbatch)

    def _linear_record(self, index: int, parts: Parts, recasts: bool) -> Linear:
        if self.fp8:
            linear = super()._linear_record(index, parts, recasts)
        else:
            weights, frozen = as_arguments(parts[0])
            linear = Linear(weights, parts[1], frozen=frozen)
        if (self.return_bias or self._reduces) and self._returns_bias_of(index):
            linear = linear._replace(biases=())
        # A later micro-batch may change a delayed scale before the input would be cast again.
        if self.save_original_input and not (self.fp8 and self.fp8_state is not None):
            linear = linear._replace(recasts_input=True)
        if self.fuse_wgrad_accumulation and parts[0][0].requires_grad and torch.is_grad_enabled():
            linear = linear._replace(main_grad=main_grad_of(parts[0][0]))
        return linear

    def _returns_bias_of(self, index: int) -> bool:
        return index == self._gemms - 1

    def _scaling_state(self, device: torch.device) -> ScalingState | None:
        state = super()._scaling_state(device) if self.fp8 else None
        if state is None or torch.compiler.is_compiling():
            return state
        for checkpoint in innermost().checkpoints:
            checkpoint.states[self] = self._recipe, state.vector
        if self._updates == clock.updates or is_recomputing():
            return state
        self.__dict__["_updates"] = clock.updates  # a module's own __setattr__ is slow
        return ScalingState(state.vector, state.records, None, True)

    def _pass(self, inp: Tensor, activation: str | None, is_first_microbatch: bool | None) -> Any:
        """y, and then the bias and the norm's result, for a layer that returns them."""
        self._begin(is_first_microbatch)
        dtype, norm = result_dtype(inp), self._norm_record() if self._norm else None
        if norm and (self.return_layernorm_output or self._gathers):
            inp, norm = normalize(inp, norm, dtype), None
        x = self._tp.before_columns(inp) if self._gathers else inp
        results = [self._dense(x, self._dense_record(norm, activation), dtype)]
        self._end(results[0], is_first_microbatch)
        if self._reduces:
            results[0] = self._tp.after_rows(results[0])
        if self.return_bias or self._reduces:
            biases = self._gemm_parameters()[-1][1]
            bias = torch.cat(biases).to(dtype) if biases else None
            if self.return_bias:
                results.append(bias)
            elif biases:
                results[0] = results[0] + bias
        if self.return_layernorm_output:
            is_whole = self.return_layernorm_output_gathered and self._tp.splits_sequence
            results.append(x if is_whole else inp)
        return tuple(results) if len(results) > 1 else results[0]

    def _stores_state(self) -> bool:
        return False  # under the name `fp8_state`

    def get_extra_state(self) -> Tensor:
        """The bytes of `fp8_state` as te_rtc.torch stores it, or none."""
        state = self._loaded
        if state is None and isinstance(self._recipe, DelayedScaling):
            state = scaling.snapshot(self.fp8_state, self._recipe, self._gemms)
        if state is None or state.is_meta:
            return super().get_extra_state()
        return state.cpu().view(torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        if state is None or (isinstance(state, Tensor) and (state.is_meta or not state.numel())):
            return
        if not isinstance(state, Tensor) or state.dtype != torch.uint8 or state[0] == _PICKLE:
            warnings.warn(
                "_extra_state is Transformer Engine's pickle, which te_rtc never opens, so the "
                "delayed scales are not loaded",
                stacklevel=2,
            )
            return
        vector = state.cpu()[: len(state) // 4 * 4].clone().view(torch.int32)
        checkpoints.check(_EXTRA_STATE, vector, self)
        self._loaded = vector
        if self._recipe is not None:
            self._restore()

    def _restore(self) -> None:
        loaded, recipe = self._loaded, self._recipe
        if loaded is not None and isinstance(recipe, DelayedScaling):
            try:
                checkpoints.check(_EXTRA_STATE, loaded, self)
            except ValueError:
                self._adopt(None, None)  # so that the next pass asks again
                raise
            self._state_on(self._device()).data.copy_(loaded)
            self._updates = -1
        self._loaded = None
