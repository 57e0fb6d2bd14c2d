"""The state of delayed scaling, and its update."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from te_rtc.training.recipes import DELAYED_ROLES, DelayedScaling, Role


class Scale:
    """Of one tensor. Its parts are separate tensors, as compiled code changes only `amax`."""

    def __init__(self, role: Role, steps: int, device: torch.device | str | None) -> None:
        self.role = role
        self.scale = torch.ones(1, dtype=torch.float32, device=device)
        self.amax = torch.zeros_like(self.scale)  # since the last update
        self.history = self.scale.new_zeros(steps)  # as in te.update_scale, with row 0 unused
        for part in self.scale, self.amax:
            torch._dynamo.mark_static_address(part)  # lets CUDA graphs use it in place

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.scale, self.amax, self.history


class DelayedState:
    """A layer's scales. They are not buffers, which `to` would round and DDP would overwrite."""

    is_fresh = False  # until the first update, or a load of learned scales; a pickle may lack it

    def __init__(
        self, recipe: DelayedScaling, products: int, device: torch.device | str | None
    ) -> None:
        self.recipe, self.products = recipe, products
        self.is_fresh = True
        self.passes = 0  # eager ones with gradients, since the last update
        with torch.inference_mode(False):
            self.scales = {
                f"{role}{i}": Scale(role, recipe.amax_history_len, device)
                for i in range(products)
                for role in DELAYED_ROLES
            }

    def parts(self) -> Iterator[Tensor]:
        return (part for scale in self.scales.values() for part in scale.parts)

    @property
    def device(self) -> torch.device:
        return next(self.parts()).device

    def moved(self, move: Callable[[Tensor], Tensor]) -> "DelayedState":
        """On the device where `move` puts tensors. From the meta device it starts afresh."""
        device = move(torch.empty(0, device=self.device)).device
        if device == self.device:
            return self
        state = DelayedState(self.recipe, self.products, device)
        if self.device.type != "meta":
            state.is_fresh = self.is_fresh
            for new, old in zip(state.parts(), self.parts(), strict=True):
                new.copy_(old)
        return state

    def inputs(self) -> dict[str, Tensor]:
        """What the operator takes of it."""
        inputs = {f"{name}_scale": scale.scale for name, scale in self.scales.items()}
        amaxes = {f"{n}_amax": s.amax for n, s in self.scales.items() if s.role == "gradient"}
        return inputs | amaxes


def reduce_amaxes(states: Sequence[DelayedState], group: "dist.ProcessGroup | None") -> None:
    """Gives each amax its greatest value over the group's processes, in one collective."""
    amaxes = [scale.amax for state in states for scale in state.scales.values()]
    if amaxes:
        packed = torch.cat(amaxes)
        dist.all_reduce(packed, dist.ReduceOp.MAX, group)
        torch._foreach_copy_(amaxes, packed.split(1))


def update(states: Sequence[DelayedState]) -> None:
    """One launch of te.update_scale for each role, however many layers there are."""
    batches = defaultdict(list)
    for state in states:
        state.passes, state.is_fresh = 0, False
        for scale in state.scales.values():
            batches[state.recipe, scale.role, scale.amax.device].append(scale.parts)
    for (recipe, role, device), batch in batches.items():
        if device.type == "meta":
            continue
        scales, amaxes, histories = zip(*batch, strict=True)
        history = torch.stack(histories).T
        history[0] = torch.cat(amaxes)
        history, scale = recipe.update(role, history, torch.cat(scales))
        # Past autograd's notice: a backward pass that is still to come may use a newer scale.
        targets = [*(each.data for each in scales), *histories]
        torch._foreach_copy_(targets, [*scale.split(1), *history.T.contiguous()])
        torch._foreach_zero_(amaxes)
