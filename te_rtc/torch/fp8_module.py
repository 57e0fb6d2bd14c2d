"""What the layers with FP8 GEMMs share: their recipe, its state, and their weights' casts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from te_rtc.core.quantizers import Layout
from te_rtc.interop import torch_private
from te_rtc.torch import checkpoints, distributed, migrations, parents, scaling
from te_rtc.torch.frozen import FrozenWeight
from te_rtc.torch.frozen.layers import as_arguments, is_thawed, moving_frozen_weights
from te_rtc.torch.frozen.loading import quantize_entries
from te_rtc.torch.operators import differentiable
from te_rtc.torch.parameters import is_dtensor, require_module, result_dtype
from te_rtc.torch.structure import constant
from te_rtc.torch.weight_amaxes import guesses_for
from te_rtc.torch.weight_cache import CachedWeight
from te_rtc.training import DelayedScaling, Recipe, layers
from te_rtc.training.layers import Dense, Norm, ScalingState
from te_rtc.training.linear import Linear
from te_rtc.training.recipes import require_recipe

Parts: TypeAlias = tuple[tuple[Tensor, ...], tuple[Tensor, ...]]  # of a GEMM's weight, and its bias

dense = differentiable("dense", layers.dense)


class FollowsRecipe(nn.Module):  # type: ignore[misc]
    """A layer that has a recipe, but no weight to cast and no scales to keep."""

    _recipe: Recipe | None = None

    @property
    def recipe(self) -> Recipe | None:
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | None) -> None:
        require_recipe(recipe)
        self._recipe = recipe


class Fp8Module(nn.Module):  # type: ignore[misc]
    """A subclass gives the parameters of its GEMMs, and runs a rule on its `_dense_record`."""

    transposed = False  # whether the weights are [in, out]
    _keeps_casts = False  # whether a pass with no gradients leaves its weights' casts in `_casts`

    def __init__(self, recipe: Recipe | None, *, gemms: int = 1, device: Any = None) -> None:
        nn.Module.__init__(self)  # not that of nn.Linear, which a subclass may also derive from
        self._start(recipe, gemms, device)

    def _start(self, recipe: Recipe | None, gemms: int, device: Any) -> None:
        """What a converted module needs of `__init__`, which itself would drop the parameters."""
        self._gemms = gemms
        self._adopt(recipe, device)
        checkpoints.guard_checkpoints(self)

    def _gemm_parameters(self) -> Sequence[Parts]:
        raise NotImplementedError

    def weights(self) -> list[Tensor]:
        """One for each GEMM. A weight that is stored in parts is joined into a copy."""
        stored = (parts for parts, _ in self._gemm_parameters())
        return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in stored]

    @property
    def recipe(self) -> Recipe | None:
        """Of this layer alone; None is no FP8. Setting another starts its scales afresh."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | None) -> None:
        if recipe != self._recipe:
            self._adopt(recipe, next(self.parameters()).device)

    def _adopt(self, recipe: Recipe | None, device: Any) -> None:
        require_recipe(recipe)
        self._literal, self._recipe = constant(recipe), recipe
        self._casts: dict[int, CachedWeight] = {}
        state = None
        if isinstance(recipe, DelayedScaling):
            state = scaling.fresh(recipe, self._gemms, device)
            parents.inform_future_parents()
        self.register_buffer(checkpoints.KEY, state, persistent=self._stores_state())

    def _stores_state(self) -> bool:
        return torch_private.is_persistent(self, checkpoints.KEY)

    def _linear_record(self, index: int, parts: Parts, recasts: bool) -> Linear:
        recipe: Any = self._literal
        for weight in parts[0]:
            if isinstance(weight, FrozenWeight):
                weights, frozen = as_arguments(parts[0])
                # A thawed weight lies just beside FP8's values, and a cast would undo the change.
                recipe = None if any(map(is_thawed, parts[0])) else recipe
                return Linear(weights, parts[1], recipe, self.transposed, True, frozen=frozen)
        if self._keeps_casts and index not in self._casts and _is_eager_inference():
            self._keep_cast(index, parts[0], "both" if self.transposed else "rowwise")
        cast = self._casts[index].cast_of(parts[0]) if index in self._casts else None
        guesses = () if cast else guesses_for(parts[0], self._recipe)
        return Linear(*parts, recipe, self.transposed, recasts, cast, amax_guesses=guesses)

    def _keep_cast(self, index: int, weights: tuple[Tensor, ...], layout: Layout) -> None:
        """Keeps no cast under FSDP, where a whole copy of the weight would undo the sharding."""
        if self._recipe is None or torch_private.is_sharded(self):
            return
        if cast := CachedWeight.of(weights, self._recipe, layout):
            self._casts[index] = cast

    def _dense_record(
        self,
        norm: Norm | None = None,
        activation: str | None = None,
        recasts: bool = False,
        parameters: Sequence[Parts] = (),
    ) -> Dense:
        """This layer as its rule takes it, with tensors in place of Values.

        `parameters` replace its own, where its GEMM also does the work of other layers.
        """
        parameters = parameters or self._gemm_parameters()
        recasts = recasts or torch_private.is_sharded(self)  # a kept copy would undo the sharding
        linears = [self._linear_record(i, parts, recasts) for i, parts in enumerate(parameters)]
        if linears[0].recipe is not linears[-1].recipe:
            linears = [linear._replace(recipe=None) for linear in linears]
        if torch_private.buffers(self)[checkpoints.KEY] is None:
            return Dense(tuple(linears), norm, activation)
        state = self._scaling_state(parameters[0][0][0].device)
        return Dense(tuple(linears), norm, activation, state)

    def _scaling_state(self, device: torch.device) -> ScalingState | None:
        return ScalingState(self._state_on(device), self.training or torch.is_grad_enabled())

    def _run(self, x: Tensor) -> Tensor:
        if is_dtensor(x):
            from te_rtc.torch import tensor_parallel

            return tensor_parallel.linear(self, x)
        return dense(x, self._dense_record(), result_dtype(x))

    def _state_on(self, device: torch.device) -> Tensor:
        """The state follows the weights, also where something moves them one by one."""
        state = torch_private.buffers(self)[checkpoints.KEY]
        if is_dtensor(state):
            state = self._own_state()
        if state.device != device and isinstance(self._recipe, DelayedScaling):
            self.fp8_state = state = scaling.moved(state, self._recipe, self._gemms, device)
        return state

    def _own_state(self) -> Any:
        """`parallelize_module` makes a replicated DTensor of it, but each process has its own."""
        if is_dtensor(self.fp8_state):
            self.fp8_state = torch_private.local_shard(self.fp8_state)
        return self.fp8_state

    def _cast_weights(self) -> None:
        self._cache_casts(self._gemm_parameters())

    def _cache_casts(self, parameters: Sequence[Parts]) -> None:
        self._casts = {}
        for index, (weights, _) in enumerate(parameters):
            self._keep_cast(index, weights, "both")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with moving_frozen_weights(self, fn):
            return self._apply_but_to_state(fn, recurse)

    def _apply_but_to_state(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> Self:
        """The scales only follow `fn` to its device, since `to_empty` would erase their values."""
        self._casts, state = {}, self._own_state()
        if state is None:
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        origin = next(self.parameters(), state).device if state.is_meta else state.device
        device = fn(torch.empty(0, device=origin)).device
        self.fp8_state = None
        try:
            super()._apply(fn, recurse)
        finally:
            self.fp8_state = state
        self._state_on(device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_casts": {}, "_keeps_casts": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.layer_attributes(state))
        if isinstance(self._recipe, DelayedScaling):
            parents.inform_future_parents()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self._recipe, DelayedScaling) and self._stores_state() and not keep_vars:
            stored = scaling.snapshot(self._own_state(), self._recipe, self._gemms)
            destination[prefix + checkpoints.KEY] = stored
            checkpoints.allow_missing_state()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        """The state is optional, both in the checkpoint and in this layer."""
        self._casts, key, state = {}, prefix + checkpoints.KEY, self._own_state()
        if key in state_dict:
            checkpoints.check(key, state_dict[key], self)
        quantize_entries(self, state_dict, prefix)
        # Hidden for a moment, and not left out of a copy, since load hooks edit this dictionary.
        stored, self.fp8_state = state_dict.pop(key, None), None
        try:
            super()._load_from_state_dict(state_dict, prefix, metadata, *others)
            given = [tensor for name, tensor in state_dict.items() if name.startswith(prefix)]
        finally:
            self.fp8_state = state
            if stored is not None:
                state_dict[key] = stored
        if state is None:
            return
        if metadata.get("assign_to_params_buffers") and given:
            state = self._state_on(given[0].device)
        if stored is not None and not stored.is_meta:
            state.data.copy_(torch_private.local_shard(stored))


def _is_eager_inference() -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def layers_of(model: nn.Module) -> list[Fp8Module]:
    require_module(model)
    return [module for module in model.modules() if isinstance(module, Fp8Module)]


def set_recipe(model: nn.Module, recipe: Recipe | None) -> None:
    """Gives `recipe` to every FP8 layer in `model`. Those that had another start afresh."""
    require_module(model)
    for layer in model.modules():
        if isinstance(layer, Fp8Module | FollowsRecipe):
            layer.recipe = recipe
    if isinstance(recipe, DelayedScaling):
        checkpoints.guard_checkpoints(model)


def update_scales(model: nn.Module, *, group: "dist.ProcessGroup | None" = None) -> None:
    """One step of delayed scaling for all of `model`, now. Training needs no such call.

    The amaxes are first reduced over `group`, by default over all processes if the recipe says so.
    """
    require_module(model)
    delayed = distributed.delayed_layers(model)
    if group is not None or distributed.is_distributed():
        shared = [layer for layer in delayed if group is not None or layer.recipe.reduce_amax]
        distributed.reduce_amaxes(shared, group)
    for layer in delayed:
        # Past autograd's notice: a backward pass that is still to come may use a newer scale.
        layer.recipe.advance(layer.fp8_state.data, after_backward_only=False)


@contextmanager
def cached_weights(model: nn.Module) -> Iterator[None]:
    """Casts each weight once, now, for all passes in the block: the micro-batches of one step.

    A weight that is changed or replaced in the block is cast again in each pass, and so are all
    after a step of torch.optim. PyTorch hides writes through `.data`, so make those outside.
    """
    found = layers_of(model)

    def drop(*_: Any) -> None:
        for layer in found:
            layer._casts = {}

    with register_optimizer_step_post_hook(drop):  # fused optimizers hide their writes too
        try:
            with torch.no_grad():
                for module in model.modules():  # a fused parent goes first, and idles its children
                    if hasattr(type(module), "_cast_weights"):
                        module._cast_weights()
            yield
        finally:
            drop()


@contextmanager
def keeping_casts(model: nn.Module) -> Iterator[None]:
    """For inference: a weight is cast at its first use in the block, in the one layout needed."""

    def may_keep(layer: Fp8Module) -> bool:
        """A weight that is offloaded or sharded is not meant to stay on the GPU."""
        is_here = all(p.numel() and not (p.is_meta or is_dtensor(p)) for p in layer.parameters())
        return is_here and not (layer._casts or layer._keeps_casts)

    found = list(filter(may_keep, layers_of(model)))
    try:
        for layer in found:
            layer._keeps_casts = True
        yield
    finally:
        for layer in found:
            layer._keeps_casts, layer._casts = False, {}
