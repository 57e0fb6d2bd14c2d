"""Record what Transformer Engine computes on small inputs: FOLDER/GROUP.npz, keys CASE/ARRAY.

    python -m scripts.yardstick.golden tests/data/golden

One-byte arrays are kept as uint8 and all others as float32. Add new cases at the end of a group,
so that the earlier ones keep their random inputs.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from scripts.yardstick import te_c
from scripts.yardstick.isolation import Failure, Steps, isolated
from scripts.yardstick.te_c import WORKSPACE, bind, tensor_scaled, zeros

Arrays: TypeAlias = dict[str, torch.Tensor]
# Groups draw inputs, and yield each case's name with its arrays or a function that computes them.
Cases: TypeAlias = Iterator[tuple[str, Arrays | Callable[[], Arrays]]]

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
BLOCKS = {"1x128": te_c.BLOCK_1X128, "128x128": te_c.BLOCK_128X128}
PLAIN = ("gelu", "silu", "relu", "qgelu", "srelu")
GATED = ("geglu", "swiglu", "reglu", "qgeglu", "sreglu", "glu")
M, N = 16, 64


def rand(*shape: int, dtype: torch.dtype = F32) -> torch.Tensor:
    return (2 * torch.randn(*shape, device="cuda")).to(BF16).to(dtype)


def all_values(dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(1 << 16, device="cuda").short().view(dtype).view(256, 256)


def to_fp8(name: str, inputs: Arrays, out: te_c.Tensor, *, dbias: bool = False) -> Arrays:
    sums = {"dbias": zeros(N, dtype=BF16)} if dbias else {}
    bind(name, *inputs.values(), out, *((sums["dbias"], WORKSPACE) if dbias else ()))()
    return inputs | sums | out.parts


def cast() -> Cases:
    def cast_all(source: torch.dtype, fp8: torch.dtype, *, both: bool = False) -> Arrays:
        out = tensor_scaled(256, 256, fp8, scale=0.7, both=both)
        bind("quantize", all_values(source), out)()
        return out.parts

    def current(x: torch.Tensor, fp8: torch.dtype, **options: Any) -> Arrays:
        out = tensor_scaled(M, N, fp8)
        te_c.bind_current_scaling(x, out, te_c.config(**options))()
        return {"x": x, **out.parts}

    def dequantize(fp8: torch.dtype, dtype: torch.dtype) -> Arrays:
        codes = torch.arange(256, device="cuda").to(torch.uint8).view(fp8).view(16, 16)
        q, y = te_c.Tensor(data=codes, scale_inv=zeros(1) + 1.3), zeros(16, 16, dtype=dtype)
        bind("dequantize", q, y)()
        return {"y": y, **q.parts}

    for name, fp8 in FORMATS.items():
        yield f"cast_all_bf16_{name}", partial(cast_all, BF16, fp8)
    dy, x = rand(M, N, dtype=BF16), rand(M, N, dtype=BF16)
    for case, name, inputs in (
        ("quantize_dbias", "quantize_dbias", {"dy": dy}),
        ("gelu_bwd_dbias", "quantize_dbias_dgelu", {"dy": dy, "x": x}),
    ):
        out = tensor_scaled(M, N, scale=11.0, both=True)
        yield case, partial(to_fp8, name, inputs, out, dbias=True)

    for name, fp8 in FORMATS.items():
        yield f"cast_all_fp16_{name}", partial(cast_all, F16, fp8)
        yield f"cast_transpose_all_bf16_{name}", partial(cast_all, BF16, fp8, both=True)
        yield f"cast_transpose_all_fp16_{name}", partial(cast_all, F16, fp8, both=True)
        yield f"current_{name}", partial(current, x, fp8)
        for tag, dtype in (("fp32", F32), ("fp16", F16), ("bf16", BF16)):
            yield f"dequantize_{name}_{tag}", partial(dequantize, fp8, dtype)
    e4m3, first = FORMATS["e4m3"], torch.arange(M * N, device="cuda").view(M, N) == 0
    yield "current_power_of_two", partial(current, x, e4m3, power_of_two=True)
    yield "current_epsilon_100", partial(current, x, e4m3, epsilon=100.0)
    yield "current_zero", partial(current, torch.zeros_like(x), e4m3)
    yield "current_tiny", partial(current, x * 1e-38, e4m3)
    yield "current_inf", partial(current, x.masked_fill(first, torch.inf), e4m3)
    yield "current_nan", partial(current, x.masked_fill(first, torch.nan), e4m3)


def activation() -> Cases:
    x, dy = rand(M, N), rand(M, N)
    dy_half = dy[:, : N // 2].contiguous()

    def both_ways(forward: str, backward: str, dy: torch.Tensor, *options: float) -> Arrays:
        y, dx = torch.zeros_like(dy), zeros(M, N)
        bind(forward, x, y, *options)()
        bind(backward, dy, x, dx, *options)()
        return {"y": y, "dx": dx} | ({"options": torch.tensor(options)} if options else {})

    yield "activation", {"x": x, "dy": dy}
    for name in PLAIN + GATED:
        yield name, partial(both_ways, name, f"d{name}", dy_half if name in GATED else dy)

    # The options are limit, alpha and offset. Few inputs reach 7; many equal or pass 1.5.
    clamped = partial(both_ways, "clamped_swiglu_v2", "clamped_dswiglu_v2", dy_half)
    yield "clamped_swiglu", partial(clamped, 7.0, 1.702, 1.0)
    yield "clamped_swiglu_tight", partial(clamped, 1.5, 1.25, 0.5)
    forward = {"x": x.to(BF16)}
    for name in ("gelu", "geglu", "swiglu"):
        out = tensor_scaled(M, N // 2 if name in GATED else N, scale=11.0)
        yield f"{name}_fp8", partial(to_fp8, name, forward, out)
    for name in ("dgeglu_cast_transpose", "dswiglu_cast_transpose"):
        out = tensor_scaled(M, N, scale=11.0, both=True)
        yield name, partial(to_fp8, name, {"dy": dy_half.to(BF16)} | forward, out)


def norm() -> Cases:
    x, dy, gamma, beta = rand(M, N) + 3, rand(M, N), rand(N), rand(N)
    sms = torch.cuda.get_device_properties(0).multi_processor_count

    def layernorm(*tail: object) -> Arrays:
        y, dx, mean, rstd = zeros(M, N), zeros(M, N), zeros(M), zeros(M)
        dgamma, dbeta = zeros(N), zeros(N)
        bind("layernorm_fwd", x, gamma, beta, 1e-5, y, mean, rstd, *tail)()
        bind("layernorm_bwd", dy, x, mean, rstd, gamma, dx, dgamma, dbeta, *tail)()
        return {"y": y, "mean": mean, "rstd": rstd, "dx": dx, "dgamma": dgamma, "dbeta": dbeta}

    def rmsnorm(*tail: object) -> Arrays:
        y, dx, rstd, dgamma = zeros(M, N), zeros(M, N), zeros(M), zeros(N)
        bind("rmsnorm_fwd", x, gamma, 1e-5, y, rstd, *tail)()
        bind("rmsnorm_bwd", dy, x, rstd, gamma, dx, dgamma, *tail)()
        return {"y": y, "rstd": rstd, "dx": dx, "dgamma": dgamma}

    yield "norm", {"x": x, "dy": dy, "gamma": gamma, "beta": beta}
    for zero_centered, tag in ((False, ""), (True, "_zero_centered")):
        yield f"layernorm{tag}", partial(layernorm, WORKSPACE, sms, zero_centered)
        yield f"rmsnorm{tag}", partial(rmsnorm, WORKSPACE, sms, zero_centered)


def softmax() -> Cases:
    # The outputs start as noise, which shows any element that a kernel leaves unwritten.
    x, dy, y, dx = (rand(2, 8, 32, 32, dtype=BF16) for _ in range(4))
    mask = (rand(2, 1, 32, 32) > 1).to(torch.uint8)
    mask[:, :, 5] = 1

    def both_ways(name: str, *mask: torch.Tensor) -> Arrays:
        outputs = {"y": y.clone(), "dx": dx.clone()}
        tensors = (x, dy, *outputs.values())
        x_, dy_, y_, dx_ = (t.flatten(0, 1) if "upper" in name else t for t in tensors)
        bind(f"{name}_forward", x_, *mask, y_, 0.6)()
        bind(f"{name}_backward", dy_, y_, dx_, 0.6)()
        return outputs

    yield "softmax", {"x": x, "dy": dy, "mask": mask}
    for name in ("scaled", "scaled_masked", "scaled_upper_triang_masked"):
        masks = (mask,) if name == "scaled_masked" else ()
        yield f"{name}_softmax", partial(both_ways, f"{name}_softmax", *masks)


def recipe() -> Cases:
    """E4M3, with a margin of 1."""
    history, scale = rand(5, 8).abs(), rand(8).abs()
    history[:, 0], history[0, 1], history[0, 2], history[:, 3] = 0, torch.inf, torch.nan, 1e-37
    name, e4m3 = "delayed_scaling_recipe_amax_and_scale_update", te_c.DTYPES[FORMATS["e4m3"]]
    unused = history.clone()
    unused[0, 4] = 0  # a tensor with a past that was not cast in this step

    def update(algo: str) -> Arrays:
        new = {"history": zeros(5, 8), "scale": zeros(8)}
        bind(name, history, scale, *new.values(), algo.encode(), e4m3, 1.0)()
        return new

    def bulk_update(algo: str) -> Arrays:
        new = {"history": unused.clone(), "scale": scale.clone()}
        lists = [te_c.Vector([tensor]) for tensor in new.values()]
        bind(f"{name}_after_reduction", unused[0], *lists, algo.encode(), e4m3, 1.0)()
        return new

    yield "update_scale", {"history": history, "scale": scale}
    for algo in ("max", "most_recent"):
        yield f"update_scale_{algo}", partial(update, algo)
    yield "bulk_update", {"history": unused, "scale": scale}
    for algo in ("max", "most_recent"):
        yield f"bulk_update_{algo}", partial(bulk_update, algo)


def special_blocks() -> torch.Tensor:
    """144 x 400, with a different kind of trouble in each 128 x 128 block."""
    x = rand(8, 16).repeat(18, 25)  # periodic, so that the record compresses
    x[:128, :128] = 0
    x[:128, 128:256] *= 1e-39  # subnormal
    x[3, 260], x[70, 300] = torch.inf, -torch.inf
    x[5, 390] = torch.nan
    x[128:, :128] = torch.nan
    x[128:, 128:256] *= 1e-37  # normal, but its scale overflows
    x[128:, 256:384] *= 1e37
    return x.to(BF16)


def block() -> Cases:
    """Scales are powers of two unless the name says `exact`."""

    def quantize(x: torch.Tensor, shape: str, fp8: str, both: bool, **options: Any) -> Arrays:
        out = te_c.block_scaled(len(x), x.shape[1], BLOCKS[shape], FORMATS[fp8], both=both)
        bind("quantize_v2", x, out, te_c.config(**options))()
        return out.parts

    x = (rand(144, 272) * torch.logspace(-3, 2, 272, device="cuda")).to(BF16)
    yield "block", {"x": x}
    for shape in BLOCKS:
        yield f"block_{shape}", partial(quantize, x, shape, "e4m3", False, power_of_two=True)

    for shape in BLOCKS:
        both = partial(quantize, x, shape, both=True)
        yield f"block_{shape}_both", partial(both, "e4m3", power_of_two=True)
        yield f"block_{shape}_e5m2", partial(both, "e5m2", power_of_two=True)
        yield f"block_{shape}_exact", partial(both, "e4m3")
    special = special_blocks()
    yield "special", {"x": special}
    for shape, (tag, dtype) in product(BLOCKS, (("bf16", BF16), ("fp32", F32))):
        run = partial(quantize, special.to(dtype), shape, "e4m3", True)
        yield f"special_{shape}_{tag}", partial(run, power_of_two=True)
        yield f"special_{shape}_{tag}_exact", run
        yield f"special_{shape}_{tag}_exact_epsilon_1", partial(run, epsilon=1.0)


GROUPS = {group.__name__: group for group in (cast, activation, norm, softmax, recipe, block)}


def to_numpy(case: Arrays | Callable[[], Arrays]) -> dict[str, Any]:
    arrays = case() if callable(case) else case
    return {
        name: (t.view(torch.uint8) if t.element_size() == 1 else t.float()).cpu().numpy()
        for name, t in arrays.items()
    }


def record_group(group: str, steps: Steps) -> None:
    steps.probe = torch.cuda.synchronize
    te_c.library()
    torch.manual_seed(0)
    for name, case in GROUPS[group]():
        if name not in steps.recorded and (arrays := steps.attempt(name, partial(to_numpy, case))):
            steps.record(name, (group, arrays))


def main() -> int:
    parser = argparse.ArgumentParser(description="Record Transformer Engine's outputs.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--timeout", type=float, default=90, help="seconds for the whole run")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    records: dict[str, dict[str, Any]] = {}
    failures = []
    for event in isolated({g: partial(record_group, g) for g in args.groups}, args.timeout):
        if isinstance(event, Failure):
            failures.append(event)
            continue
        group, arrays = event.value
        records.setdefault(group, {}).update({f"{event.name}/{k}": v for k, v in arrays.items()})
    for group, record in records.items():
        path = args.folder / f"{group}.npz"
        np.savez_compressed(path, **record)
        print(f"{path}: {len(record)} arrays, {path.stat().st_size // 1024} KiB")
    for failure in failures:
        print(f"FAILED {failure.name}: {failure.reason}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
