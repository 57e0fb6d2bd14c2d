"""All that te_rtc uses of PyTorch beyond its public interface.

tests/torch/test_private.py checks each. The first three are what torch.compile's generated code
calls: the public wrappers around them cost more than a whole replay.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., Any])

_SDPA = torch._C._nn.scaled_dot_product_attention
_is_profiling = torch.autograd._profiler_enabled


def cuda_allocator(shape: Any, strides: Any, dtype: torch.dtype) -> Callable[[], Tensor]:
    return partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)


def stream_getter(ordinal: int) -> Callable[[], int]:
    return partial(torch._C._cuda_getCurrentRawStream, ordinal)


def device_getter() -> Callable[[], int]:
    getter: Callable[[], int] = torch._C._cuda_getDevice
    return getter


# How many dispatch modes, such as a FLOP counter or selective checkpointing, watch operators now.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack

# The id of the backward pass that this thread is working for, or -1.
backward_pass: Callable[[], int] = torch._C._current_graph_task_id


def needs_autograd() -> bool:
    """Whether a call must go through its autograd.Function even though no input needs a gradient.

    The profiler and torch.jit.trace see the call only that way, and it refuses a dual tensor.
    """
    is_watched = _is_profiling() or torch._C._is_tracing()
    return bool(is_watched or torch.autograd.forward_ad._current_level >= 0)


def unwatched() -> AbstractContextManager[Any]:
    """Hides a block's operators from all dispatch modes."""
    return torch.utils._python_dispatch._disable_current_modes()  # type: ignore[no-any-return]


def accumulation_hooks(parameter: Tensor) -> dict[int, Any] | None:
    """The hooks that `register_post_accumulate_grad_hook` has added."""
    return parameter._post_accumulate_grad_hooks  # type: ignore[no-any-return]


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` with no provision for torch.func, whose tensors te_rtc refuses anyway."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def constant_to_compiler(function: F) -> F:
    """As torch.compiler.assume_constant_result, which would take seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hidden_from_compiler(function: F) -> F:
    """As torch.compiler.disable, but it imports the compiler only at the first call."""
    hidden: F = torch._disable_dynamo(function)
    return hidden


def never_compiled(function: F) -> F:
    """For code that only eager mode reaches. It marks the code object, so a call costs no more.

    The compiler gives up for good on each frame that it has met under a dispatch mode, such as a
    FLOP counter. It would then start on the functions that those frames call.
    """
    frames = torch._C._dynamo.eval_frame
    with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, with_callees)
    return function


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source to its target, in a few launches for all of them."""
    if targets:
        torch._foreach_copy_(targets, sources)


def stamp(tensor: Tensor) -> tuple[object, ...]:
    """A value that changes with any write that PyTorch counts. Inference tensors keep no count."""
    return tensor._version, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


@constant_to_compiler
def is_exporting() -> bool:
    """Called for real: PyTorch 2.8 to 2.11 take it for True whenever they compile."""
    return bool(torch.compiler.is_exporting())


def is_fsdp_wrapped(param: Tensor) -> bool:
    """Under FullyShardedDataParallel, whose shards look like whole tensors."""
    return getattr(param, "_fsdp_flattened", False)


def is_sdpa_replaced() -> bool:
    """Whether scaled_dot_product_attention is patched, as PyTorch's context parallelism does."""
    return nn.functional.scaled_dot_product_attention is not _SDPA


@constant_to_compiler
def autocasts_to_float32(operator: str) -> bool:
    """Whether autocast runs this norm in float32 on a GPU, which depends on PyTorch's version."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "AutocastCUDA"))


def tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(kind, function, tree)


# A tensor subclass with this for its __torch_function__ is seen only by __torch_dispatch__.
no_torch_function = torch._C._disabled_torch_function_impl


def wrapper_tensor(kind: type, shape: Any, strides: Any, dtype: torch.dtype, device: Any) -> Any:
    """An instance of a tensor subclass, with no memory of its own."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a call of an operator writes to. Of a collective all count."""
    if operator.namespace == "c10d":
        return torch.utils._pytree.tree_leaves((args, kwargs))  # type: ignore[no-any-return]
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    names = (each.name for each in declared if each.alias_info and each.alias_info.is_write)
    return torch.utils._pytree.tree_leaves([given.get(name) for name in names])  # type: ignore[no-any-return]


def wait_for_collective(result: Any) -> None:
    """Waits for a c10d operator, which returns its work handle last."""
    torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def local_shard(tensor: Any) -> Any:
    """A DTensor's local tensor, with no autograd in between. Anything else is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def has_memory_budget() -> bool:
    """Whether torch.compile may recompute any operator to save memory. Only while compiling."""
    return bool(torch._functorch.config.activation_memory_budget < 1)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP frees the module's parameters between its passes."""
    return "_is_fsdp_managed_module" in module.__dict__


def compiled_or_checkpointed(wrapper: nn.Module) -> nn.Module | None:
    """The module within what torch.compile or checkpoint_wrapper returned, and else None."""
    return wrapper._modules.get("_orig_mod", wrapper._modules.get("_checkpoint_wrapped_module"))


def base_of(view: Tensor) -> Tensor | None:
    """The tensor that it is a view of. PyTorch keeps no such record in inference mode."""
    return view._base


def as_no_view(x: Tensor) -> Tensor:
    """The same memory as a tensor that autograd does not take for a view, so that a caller may
    change it in place. Nothing may save x."""
    return torch.ops.aten._unsafe_view(x, x.shape)


def is_fsdp2_module(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def fsdp2_has_run(module: nn.Module) -> bool:
    """Whether FSDP2 has run the module, after which the way it gathers each parameter is fixed."""
    return module._get_fsdp_state()._is_root is not None


def fsdp2_records(model: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """FSDP2's record of each parameter that it shards, by the module and the name there."""
    states = [each._get_fsdp_state() for each in model.modules() if is_fsdp2_module(each)]
    groups = (g for s in states for g in vars(s).get("_fsdp_param_groups") or [s._fsdp_param_group])
    records = (record for group in groups if group for record in group.fsdp_params)
    return {(x._module_info.module, x._module_info.param_name): x for x in records}


def fsdp2_reshards_partly(record: Any) -> bool:
    """Whether the parameter is resharded over fewer ranks, as a number for `reshard_after_forward`
    asks."""
    return record.post_forward_mesh_info not in (None, record.mesh_info)


def for_each_fsdp2_shard(record: Any, call: Callable[[Tensor], None]) -> None:
    """Calls `call` on this process's shard now, and on each that a move or a load puts in its
    place."""
    reset = record.reset_sharded_param

    def reset_and_call() -> None:
        reset()
        call(local_shard(record.sharded_param))

    record.reset_sharded_param = reset_and_call
    call(local_shard(record.sharded_param))


def calling_ddp() -> nn.Module | None:
    """The DistributedDataParallel whose forward pass is running."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def allows_uneven_inputs(ddp: nn.Module) -> bool:
    """Whether it has been put under `join`, where another process may already have finished."""
    return bool(ddp._join_config.enable)


def buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers.

    This is quicker than an attribute, which goes through `__getattr__`.
    """
    return module._buffers  # type: ignore[no-any-return]


def parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters, including those that are None."""
    return module._parameters  # type: ignore[no-any-return]


def parameter_of(module: nn.Module, name: str) -> Any:
    """As `getattr`, which reaches a parameter only after the ordinary look-up has failed."""
    own = module._parameters
    return own[name] if name in own else getattr(module, name)


def children(module: nn.Module) -> dict[str, Any]:
    """The submodules by name, including those that `named_children` leaves out because they are
    None or have two names."""
    return module._modules  # type: ignore[no-any-return]


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before the module's forward, and then those that run after it."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def remove_hooks(module: nn.Module, matches: Callable[[Any], bool]) -> None:
    """Removes the matching forward and load hooks.

    Handles cannot do that, since they do not survive a copy of the module.
    """
    flags = module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs
    for hooks in (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._load_state_dict_pre_hooks,
    ):
        for key, hook in list(hooks.items()):
            if matches(hook.hook if isinstance(hook, nn.modules.module._WrappedHook) else hook):
                for each in hooks, *flags:
                    each.pop(key, None)


def ignored_by_ddp(ddp: nn.Module) -> set[str]:
    """The names of the parameters and buffers that it leaves alone. It exists before `module`."""
    names: set[str] = ddp.parameters_to_ignore
    return names


def find_buffers_again(ddp: nn.Module) -> None:
    ddp._assign_modules_buffers()


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def bare_copy(module: nn.Module) -> nn.Module:
    """A module with the same attributes and tensors, but no children, hooks or patched forward."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    twin._parameters.update(module._parameters)
    twin._buffers.update(module._buffers)
    taken = {*vars(twin), "forward", "_compiled_call_impl"}
    vars(twin).update((name, value) for name, value in vars(module).items() if name not in taken)
    return twin


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_pre_hooks or module._backward_hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call may run more than the class's own forward."""
    return has_hooks(module) or "forward" in module.__dict__


def has_global_module_hooks() -> bool:
    hooks = nn.modules.module
    return bool(
        hooks._global_forward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_backward_pre_hooks
        or hooks._global_backward_hooks
    )
