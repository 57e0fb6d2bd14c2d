"""Turns transformers' masks into lengths and windows, so that attention skips what they hide.

Each mask means what it would for "sdpa", or with `additive` for "eager". A mask that our kernels
cannot express stays the dense tensor that transformers would have made.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from te_rtc.core.spec import HostArray
from te_rtc.interop import torch_private

_TAG = "_te_rtc_visibility"
_LABELS = "_te_rtc_labels"
_NO_PADDING = "_te_rtc_no_padding"


class Lengths(NamedTuple):
    """Of sequences in a batch whose rows lie end to end, as te.attention takes them."""

    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor
    offsets_q: Tensor
    offsets_kv: Tensor


@dataclass(frozen=True)
class Visibility:
    """Which keys each query sees, for as many queries as keys.

    To other code that reads it, such as a hook, it acts as the dense mask.
    """

    causal: bool
    window: int | None  # the keys that a query sees, its own included
    lengths: Lengths | None
    shape: tuple[int, int, int, int]
    dense: Callable[[], Tensor]

    ndim = 4  # transformers asks, where a model hands the mask on to another

    def to(self, device: Any, **_: Any) -> "Visibility":
        """Accelerate calls this to move a block's arguments to the block's device."""
        lengths = self.lengths and Lengths(*(part.to(device) for part in self.lengths))
        return replace(self, lengths=lengths)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a converted block's mask has no {name}; use its clone()")
        return getattr(self.dense(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.dense()[index]

    def __invert__(self) -> Tensor:
        return ~self.dense()

    def __and__(self, other: Any) -> Tensor:
        return self.dense() & other

    def __or__(self, other: Any) -> Tensor:
        return self.dense() | other

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_private.tree_map_only(cls, lambda x: x.dense(), (args, kwargs or {}))
        return func(*args, **kwargs)


def show_labels(model: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """A language model's pre-hook, which attaches the labels to the padding mask.

    Attention can then skip the padded queries that the loss ignores.
    """
    mask: Any = kwargs.get("attention_mask")
    labels: Any = kwargs.get("labels")
    if torch.compiler.is_compiling() or not (type(mask) is type(labels) is Tensor):
        return None
    if mask.shape != labels.shape or kwargs.keys() & {"shift_labels", "ignore_index"}:
        return None
    real = mask.to(torch.bool, copy=True)  # transformers hands on a boolean mask as it is
    setattr(real, _LABELS, labels)
    return args, kwargs | {"attention_mask": real}


def no_padding(tokens: Tensor) -> Tensor:
    """A padding mask of ones, which `is_no_padding` recognizes without reading the GPU's memory."""
    one = torch.ones((), dtype=torch.bool, device=tokens.device)
    mask = one.expand(tokens.shape[:2])
    for each in one, mask:
        setattr(each, _NO_PADDING, True)
    return mask


def is_no_padding(mask: object) -> bool:
    """It also recognizes a view of that mask, such as GPT-2 makes."""
    base = torch_private.base_of(mask) if isinstance(mask, Tensor) else None
    return hasattr(mask, _NO_PADDING) or hasattr(base, _NO_PADDING)


def compact_mask(*, additive: bool = False, **arguments: Any) -> Visibility | Tensor | None:
    """A mask of O(tokens) memory, for models whose blocks are known not to read it themselves."""
    if isinstance(mask := arguments.get("attention_mask"), Visibility):
        return mask
    return _visibility(arguments, additive) or _dense(additive)(**arguments)


def tagged_mask(*, additive: bool = False, **arguments: Any) -> Tensor | None:
    """The dense mask, for all other models. Its Visibility is attached until it is written to."""
    mask = _dense(additive)(**arguments)
    if (
        mask is not None
        and not mask.is_inference()
        and (visibility := _visibility(arguments, additive))
    ):
        setattr(mask, _TAG, (visibility, torch_private.stamp(mask)))
    return mask


def visibility_of(mask: object) -> Visibility | None:
    if isinstance(mask, Visibility):
        return mask
    if torch.compiler.is_compiling() or not hasattr(mask, _TAG):
        return None
    visibility, stamp = getattr(mask, _TAG)
    return visibility if stamp == torch_private.stamp(mask) else None


def _dense(additive: bool) -> Any:
    return masking_utils.eager_mask if additive else masking_utils.sdpa_mask


def _visibility(arguments: dict[str, Any], additive: bool) -> Visibility | None:
    """None if our kernels cannot express the mask, or if sdpa would get no mask at all."""
    if not _is_plain_pass(arguments):
        return None
    rules: dict[str, list[Any]] = {}
    for kind, value in _rules(arguments.get("mask_function", masking_utils.causal_mask_function)):
        rules.setdefault(kind, []).append(value)
    causal, window = "causal" in rules, min(rules.get("window", ()), default=None)
    padding, segments = arguments.get("attention_mask"), rules.get("segments", [])
    batch, tokens = arguments["batch_size"], arguments["q_length"]
    # A model forbids sdpa to drop the mask when it has a use of its own for it, and packing does.
    may_drop = arguments.get("allow_is_causal_skip" if causal else "allow_is_bidirectional_skip")
    if "other" in rules or (window and not causal) or not (may_drop or segments):
        return None
    if "positions" in rules and not segments:
        return None
    lengths = None
    if arrays := segments if padding is None else [padding, *segments]:
        each = arrays[0]
        if len(arrays) > 1 or is_tracing(each) or each.is_meta or each.shape != (batch, tokens):
            return None
        on_host = each.cpu().numpy()  # transformers has waited for it too, or would for sdpa
        if segments or not on_host.all():
            spans = _segments(on_host) if segments else _real_runs(on_host, causal, _labels(each))
            if spans is None:
                return None
            lengths = _lengths(*spans, each.device)
    if window and window >= tokens:
        window = None
    # While a CUDA graph is captured, some versions of transformers make even a causal mask dense.
    if lengths is None and window is None and not (additive and causal) and not is_tracing():
        return None
    dense = partial(_dense(additive), **arguments)
    return Visibility(causal, window, lengths, (batch, 1, tokens, tokens), dense)


def _is_plain_pass(arguments: dict[str, Any]) -> bool:
    """Whether the pass is in 16 bits and has no cached keys. A static cache has tensor offsets."""
    offsets = arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
    device = torch.device(arguments.get("device", "cpu")).type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    return (
        all(type(offset) is int and offset == 0 for offset in offsets)
        and arguments.get("q_length") == arguments["kv_length"] > 1
        and (autocast or arguments.get("dtype") in (torch.bfloat16, torch.float16))
    )


def _rules(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """What a mask function demands of a visible key, read from transformers' own closures.

    A closure holds its variables in the order of their names. Any other form is "other".
    """
    is_theirs = getattr(function, "__module__", None) == masking_utils.__name__
    maker = function.__qualname__.partition(".")[0] if is_theirs else None
    cells = function.__closure__ or () if is_theirs else ()
    held: list[Any] = [maker, *(cell.cell_contents for cell in cells)]
    match held:
        case ("causal_mask_function",):
            yield "causal", None
        case ("bidirectional_mask_function",):
            pass
        case "sliding_window_overlay", int(window) if window > 0:
            yield "window", window
        case "packed_sequence_mask_function", segments:
            yield "segments", segments
        case "remap_positions_for_packed_sequence", inner, _:
            # Positions rise by 1 within a segment, so they leave each distance there as it is.
            yield "positions", None
            yield from _rules(inner)
        case "and_masks", functions:
            for inner in functions:
                yield from _rules(inner)
        case _:
            yield "other", None


class _Spans(NamedTuple):
    starts: HostArray  # among all tokens of the batch
    lengths: HostArray


def _segments(numbers: HostArray) -> tuple[_Spans, _Spans] | None:
    """The spans of packed sequences, for queries and for keys. None if one is not contiguous."""
    steps = np.diff(numbers, axis=1, prepend=numbers[:, :1] - 1)
    if (steps < 0).any():
        return None
    starts = np.flatnonzero(steps)
    # Empty sequences fill up to a power of two, since each new count would need a new plan.
    starts = np.pad(starts, (0, _spare(starts.size)), constant_values=numbers.size)
    spans = _Spans(starts, np.diff(starts, append=numbers.size))
    return spans, spans


def _spare(count: int) -> int:
    return (1 << (count - 1).bit_length()) - count


def _labels(mask: Tensor) -> HostArray | None:
    return getattr(mask, _LABELS).cpu().numpy() if hasattr(mask, _LABELS) else None


def _real_runs(
    real: HostArray, causal: bool, labels: HostArray | None
) -> tuple[_Spans, _Spans] | None:
    """The spans of each row's queries and keys. None if padding lies between real tokens.

    Padded queries are computed too if they see any key, since classifiers and encoders may read
    their results. They are left out only if the row's labels show that the loss ignores them.
    """
    batch, tokens = real.shape
    rows, firsts, lengths = np.arange(batch) * tokens, real.argmax(1), real.sum(1)
    ends = tokens - real[:, ::-1].argmax(1)
    if ((ends - firsts != lengths) & (lengths > 0)).any():
        return None
    keys = _Spans(rows + firsts, lengths)
    if not causal:
        return _Spans(rows, np.full(batch, tokens)), keys
    queries = tokens - firsts
    if labels is not None:  # position i is scored against label i + 1
        is_scored = (labels != -100) & (np.arange(tokens) > ends[:, None])
        queries = np.where(is_scored.any(1), queries, lengths)
    return _Spans(keys.starts, queries), keys


def _lengths(queries: _Spans, keys: _Spans, device: torch.device) -> Lengths:
    count = queries.starts.size
    table = np.zeros((4, (count + 4) // 4 * 4), np.int32)  # each row is aligned, in one copy
    table[0, 1 : count + 1], table[1, 1 : count + 1] = (
        queries.lengths.cumsum(),
        keys.lengths.cumsum(),
    )
    table[2, :count], table[3, :count] = queries.starts, keys.starts
    return Lengths(*torch.from_numpy(table).to(device)[:, : count + 1])
