"""The share of one token's matmul FLOPs that runs in FP8.

A token costs two FLOPs for each element of every weight that it meets, so elements are counted.
Attention's own matmuls depend on the sequence's length, and are left out.
"""

from torch import nn

from te_rtc.torch.convert.hf.experts import Fp8Experts, is_experts
from te_rtc.torch.fp8_module import Fp8Module

_TOP_K = "top_k", "topk", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k"


def fp8_share(model: nn.Module) -> float | None:
    """None if the model has no matmul, or has experts and does not say how many a token visits."""
    try:
        in_fp8, total = _elements(model, [], set())
    except LookupError:
        return None
    return in_fp8 / total if total else None


def _elements(
    module: nn.Module, parents: list[nn.Module], seen: set[nn.Module]
) -> tuple[float, float]:
    """How many weight elements a token meets in FP8, and how many in all."""
    if module in seen or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return 0, 0
    seen.add(module)
    in_fp8 = total = 0.0
    for name, weight in module.named_parameters(recurse=False):
        if nn.parameter.is_lazy(weight) or "bias" in name:
            continue
        if weight.ndim == 3 and (is_experts(module) or "Experts" in type(module).__name__):
            size = weight.numel() * _visited(len(weight), [*parents, module])
        else:
            size = weight.numel() * ("weight" in name and weight.ndim > 1)
        total += size
        if isinstance(module, Fp8Experts):
            in_fp8 += size * module._share_in_fp8(name)
        elif isinstance(module, Fp8Module) and module.recipe:
            in_fp8 += size
    for name, child in module.named_children():
        part, whole = _elements(child, [*parents, module], seen)
        is_list = name == "experts" and isinstance(child, nn.ModuleList | nn.ModuleDict)
        factor = _visited(len(child), [*parents, module]) if is_list and whole else 1
        in_fp8, total = in_fp8 + factor * part, total + factor * whole
    return in_fp8, total


def _visited(experts: int, path: list[nn.Module]) -> float:
    """The share of the experts that a token visits, from the nearest top-k setting on `path`."""
    for module in reversed(path):
        holders = [vars(each) for each in (module, *module.children())]
        found = [holder.get(name) for holder in holders for name in _TOP_K]
        # A config's top_k is that of sampling.
        found += [getattr(vars(module).get("config"), name, None) for name in _TOP_K[2:]]
        if top_k := next((k for k in found if type(k) is int and k > 0), None):
            return min(top_k / experts, 1)
    raise LookupError
