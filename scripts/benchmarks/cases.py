"""What is measured: families of cases, their shapes and their peers. BF16 in, E4M3 out."""

from dataclasses import dataclass, field
from math import prod

SHAPES = LARGEST, MIDDLE, _ = "16384x16384", "16384x4096", "4096x1024"
RAGGED_WIDTH = "16384x4099"
FEW_GROUPS = "8x4096x4096x7168"
LAYER, LONG_LAYER, LLAMA = "8x2048x4096", "1x16384x4096", "8x2048x2048"
PEER_TITLES = {
    "te": "Transformer Engine",
    "cudnn": "cuDNN",
    "eager": "Eager",
    "compile": "torch.compile",
    "liger": "Liger",
    "torchao": "torchao",
    "torch": "PyTorch",
    "bf16": "BF16",
    "scaled": "PyTorch FP8",
    "scaled_fast": "PyTorch FP8, fast sums",
    "first": "First algorithm",
    "flash": "Flash",
    "baseline": "Baseline",
    "tenth": "A tenth of the rows",
    "again": "The same steps again",
    "fixed": "One token count",
    "native": "te_rtc.torch",
}
PACKAGES = {"compile": "triton", "liger": "liger_kernel", "torchao": "torchao"}  # that peers need
ADAMW_CASES = {"adamw": 14.0, "adamw_clipped": 16.0, "adamw_host": 0.0}
WINDOW_KEYS = 1024
# As many tokens as four sequences of 4096, and within 0.1% as many pairs of them.
RAGGED_LENGTHS = (
    *(290, 7001, 47, 401, 160, 2050, 1, 230, 333, 101),
    *(3499, 64, 211, 257, 129, 1003, 90, 177, 190, 150),
)

# The families that time forward and backward passes of a model, by the wall clock.
MODEL_FAMILIES = ("training", "host_layer", "token_counts", "trainer")


@dataclass(frozen=True)
class Family:
    # Each case, with the least bytes that it must move for an element of the input.
    # 0 where memory is not the limit.
    cases: dict[str, float]
    peers: tuple[str, ...] = ("te", "compile")
    shapes: tuple[str, ...] = SHAPES
    ragged: bool = False  # whether the rows at MIDDLE also time a shape that nothing divides
    fixed: bool = False  # whether it means nothing at other shapes
    capability: int | None = None  # whose path te_rtc is held to
    own_shapes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # fixed, by case
    own_peers: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by case


def _attention(
    peers: tuple[str, ...],
    cases: tuple[str, ...] = ("fwd", "fwd_causal", "bwd", "bwd_causal"),
    lengths: tuple[int, ...] = (1024, 4096, 16384),
    *,
    fixed: bool = False,
    capability: int | None = None,
) -> Family:
    """Batch x tokens x heads x size, with 16384 tokens in a batch and 2048 values in a token."""
    shapes = (f"{16384 // n}x{n}x{2048 // size}x{size}" for size in (64, 128) for n in lengths)
    return Family(dict.fromkeys(cases, 0), peers, tuple(shapes), fixed=fixed, capability=capability)


_SCALED = (
    *("quantize", "cast_transpose_dbias", "mxfp8_both", "dgelu_dbias_ct"),
    *("layernorm", "layernorm_bwd", "softmax", "fp8_split"),
)
_OWN_LAYERS = "linear", "linear_delayed", "transformer_layer", "transformer_layer_delayed"
COMPATIBLE_LAYERS = tuple(f"compatible_{case}" for case in _OWN_LAYERS)
_HOST_LAYERS = _OWN_LAYERS + COMPATIBLE_LAYERS
ROPE_CASES = {"rope": 4, "rope_qk_norm": 4, "rope_qk_norm_bwd": 6}
ROPE_SHAPES = "2x4096x32x128", "8x2048x16x128", "8x2048x32x64"  # q of Llama 8B, Qwen3, Llama 1B
_LOGITS = "8192x32000", "8192x50257", "4096x128256", "4096x262144"
STEP_TITLES = {
    "llama_1b": "Llama 3.2 1B",
    "llama_8b": "Llama 3 8B",
    "qwen3": "Qwen3 0.6B",
    "vit": "ViT-L",
    "moe": "Qwen3 30B-A3B",
    "flax": "Flax GPT",
    "lora": "Llama 3 8B LoRA",
}
FAMILIES = {
    # A case is a model, Hugging Face's but for flax, and a shape is batch x tokens.
    # Each is a training step, but for decode, which generates so many tokens.
    "step": Family(
        dict.fromkeys((*STEP_TITLES, "decode"), 0),
        ("eager", "compile", "liger", "torchao"),
        shapes=(),
        fixed=True,
        own_shapes={
            "llama_1b": ("4x2048", "1x2048"),
            "llama_8b": ("2x4096", "1x1024"),
            "qwen3": ("8x2048",),
            "vit": ("128x197",),
            "moe": ("2x4096",),
            "flax": ("8x2048",),
            "lora": ("4x2048", "1x1024"),
            "decode": ("32x64", "1x64"),
        },
        own_peers={
            "vit": ("eager", "compile", "torchao"),
            "moe": ("eager", "compile"),
            "flax": ("bf16",),
            "lora": ("eager", "compile", "liger"),
            "decode": ("eager",),
        },
    ),
    "cast": Family(
        {
            "quantize": 3,
            "cast_transpose": 4,
            "cast_transpose_dbias": 4,
            "current_scaling": 5,
            "dequantize": 3,
            "transpose_fp8": 2,
        },
        ragged=True,
    ),
    "activation": Family(
        {
            "mxfp8_row": 3 + 1 / 32,
            "mxfp8_both": 4 + 2 / 32,
            "block_1x128": 3 + 4 / 128,
            "block_128x128": 3 + 4 / 128**2,
            "gelu_fp8": 3,
            "swiglu_fp8": 2.5,
            "dgelu_dbias_ct": 6,
            "dswiglu_ct": 5,
        },
        ragged=True,
    ),
    # A cast that measures first reads its input twice.
    "formats": Family(
        {
            "rowwise": 3,
            "rowwise_both": 6,
            "nvfp4": 4 + 9 / 16,
            "nvfp4_weight": 4 + 9 / 8,
            "nvfp4_input": 4 + 9 / 8,
            "nvfp4_gradient": 4 + 9 / 8,
            "nvfp4_dequantize": 2 + 9 / 16,
        },
        (),
        (LARGEST, MIDDLE),
    ),
    "gemm": Family(
        {"fp8_fast": 0, "fp8_split": 0},
        ("torch",),
        ("8192x8192x8192", "16384x4096x4096", "128x14336x4096"),
    ),
    "gemm_scaled": Family(
        dict.fromkeys(("block", "mxfp8", "row_scales", "fp4"), 0), ("bf16",), ("8192x8192x8192",)
    ),
    # Groups x rows in each x n x k.
    "grouped": Family(
        {gemm + sizes: 0 for gemm in ("fwd", "dgrad", "wgrad") for sizes in ("", "_skewed")},
        ("bf16", "scaled", "scaled_fast"),
        ("128x512x1536x2048", "128x512x2048x768", FEW_GROUPS),
        fixed=True,
    ),
    "host": Family(
        dict.fromkeys(("quantize", "rmsnorm", "activation"), 0),
        ("torch",),
        ("128x128",),
        fixed=True,
    ),
    "norm": Family(
        {
            "layernorm": 4,
            "layernorm_fp8": 3,
            "layernorm_bwd": 6,
            "rmsnorm": 4,
            "rmsnorm_fp8": 3,
            "rmsnorm_bwd": 6,
        },
        ("te", "cudnn", "compile", "liger"),
    ),
    "softmax": Family({"softmax": 4, "softmax_masked": 4, "softmax_causal": 3, "softmax_bwd": 6}),
    "widths": Family(
        {"layernorm": 4, "rmsnorm": 4, "softmax": 4},
        (),
        ("98304x768", "16384x5120", "1024x65536", RAGGED_WIDTH),  # 2^26 elements or more
        fixed=True,
    ),
    "model_ops": Family(
        ROPE_CASES
        | {"cross_entropy": 2, "cross_entropy_bwd": 4, "linear_cross_entropy": 0}
        | ADAMW_CASES,
        ("compile",),
        _LOGITS,
        fixed=True,
        own_shapes=dict.fromkeys(ROPE_CASES, ROPE_SHAPES)
        | {"linear_cross_entropy": ("8192x128256x4096",)}
        | dict.fromkeys(ADAMW_CASES, ("128x1024x4096",))
        | {"adamw_host": ("300x32x32",)},
        own_peers=dict.fromkeys(ADAMW_CASES, ("torch",))
        | {"linear_cross_entropy": ("compile", "liger")},
    ),
    "scaling": Family(
        dict.fromkeys(_SCALED, 0),
        ("tenth",),
        ("163840x4096", "540160x4096"),  # the second is past 2^31 elements
        fixed=True,
        own_shapes={"fp8_split": ("163840x4096x4096", "540160x4096x4096")},
    ),
    "attention": _attention(("cudnn", "flash")),
    "attention_portable": _attention(("flash",), capability=80),
    "attention_deterministic": _attention(("baseline",), ("bwd", "bwd_causal")),
    "attention_window": _attention(
        ("baseline",), ("fwd_causal", "bwd_causal"), (16384,), fixed=True
    ),
    "attention_ragged": _attention(("baseline",), lengths=(4096,), fixed=True),
    "attention_sinks": _attention(("baseline",), lengths=(4096,)),
    "attention_softcap": _attention(("baseline",), lengths=(4096,)),
    # The two passes take q, k and v already cast. A layer's peer is itself with 16-bit attention.
    "attention_fp8": Family(
        dict.fromkeys(("fwd", "fwd_causal", "bwd", "bwd_causal", "layer"), 0),
        ("cudnn",),
        ("4x4096x16x128", "1x16384x16x128"),
        own_shapes={"layer": (LONG_LAYER,)},
        own_peers={"layer": ("baseline",)},
    ),
    # One query against the shape's tokens.
    "attention_decoding": Family(
        {"decode": 4}, ("torch",), ("1x32768x16x128", "4x8192x8x128", "1x32768x32x64")
    ),
    "attention_host": Family({"decode_host": 0}, ("torch",), ("1x2048x8x128",), fixed=True),
    # A case is a model and a recipe. Linear is tokens x outputs x inputs, and the others are
    # batch x tokens x hidden size.
    "training": Family(
        dict.fromkeys(("layer_delayed", "layer_current", "llama_current", "linear_current"), 0),
        ("compile", "bf16"),
        (
            *("16384x8192x8192", "16384x4096x4096", "16384x2048x2048", "16384x1024x1024"),
            *("4096x8192x8192", "4096x4096x4096", "1024x4096x4096"),
        ),
        own_shapes={
            "layer_delayed": (LAYER, "8x2048x2048", "8x2048x1024", "1x2048x4096"),
            "layer_current": (LAYER,),
            "llama_current": (LLAMA, "2x2048x2048"),
        },
    ),
    # Under current scaling, unless the case says otherwise.
    "host_layer": Family(
        dict.fromkeys(_HOST_LAYERS, 0),
        ("bf16",),
        ("256x1024x1024",),
        fixed=True,
        own_shapes={case: ("1x256x1024",) for case in _HOST_LAYERS if "layer" in case},
        own_peers=dict.fromkeys(COMPATIBLE_LAYERS, ("native",)),
    ),
    "token_counts": Family({"layer_current": 0}, ("again", "fixed"), ("1x4096x2048",), fixed=True),
    "trainer": Family(
        {"fixed_lengths": 0, "varying_lengths": 0}, ("bf16",), ("4x512x1024",), fixed=True
    ),
    # Last, because later rows in the same process would run the algorithms that these choose.
    "gemm_tuned": Family(
        {"fp8_fast_tuned": 0, "block_tuned": 0}, ("first",), ("8192x8192x8192", "16384x4096x4096")
    ),
}


def extents(shape: str) -> list[int]:
    return [int(extent) for extent in shape.split("x")]


@dataclass(frozen=True)
class Task:
    """One row of the record."""

    family: str
    case: str
    shape: str

    def __str__(self) -> str:
        return f"{self.family} {self.case} {self.shape}"

    @property
    def peers(self) -> tuple[str, ...]:
        family = FAMILIES[self.family]
        return family.own_peers.get(self.case, family.peers)

    @property
    def is_attention(self) -> bool:
        return self.family.startswith("attention") and not self.is_training

    @property
    def is_host(self) -> bool:
        return self.family in ("host", "attention_host")

    @property
    def is_gemm(self) -> bool:
        return self.family.startswith("gemm")

    @property
    def is_training(self) -> bool:
        return self.family in MODEL_FAMILIES or self.case == "layer"

    @property
    def has_vocabulary(self) -> bool:
        """Whether it is the whole step of a language model of Hugging Face's."""
        return self.family == "step" and self.case not in ("vit", "flax")

    @property
    def is_training_step(self) -> bool:
        return self.family == "step" and self.case in STEP_TITLES

    @property
    def model(self) -> str:
        """Of a training row: "linear", "layer" or "llama"."""
        if self.family == "trainer":
            return "llama"
        return self.case.removeprefix("compatible_").removeprefix("transformer_").partition("_")[0]

    @property
    def flops(self) -> float:
        """0 where they are not the measure."""
        if self.is_gemm or self.family == "grouped":
            return 2 * prod(extents(self.shape))
        if not self.is_attention or self.family == "attention_window" or "decode" in self.case:
            return 0
        forward = 4 * prod(extents(self.shape)) * extents(self.shape)[1]
        return forward * (2.5 if "bwd" in self.case else 1) * (0.5 if "causal" in self.case else 1)

    @property
    def bytes_moved(self) -> float:
        sizes = extents(self.shape)
        mask = sizes[1] ** 2 if self.case == "softmax_masked" else 0  # the heads share it
        return FAMILIES[self.family].cases[self.case] * prod(sizes) + mask

    @property
    def ragged_shape(self) -> str | None:
        if not FAMILIES[self.family].ragged or self.shape != MIDDLE:
            return None
        return "16383x4098" if "glu" in self.case else "16383x4099"


FIRST_STEP = Task("step", "llama_1b", "4x2048")  # the row that also starts from empty caches
FLAX_STEP = Task("step", "flax", "8x2048")
SHORT_LORA_STEP = Task("step", "lora", "1x1024")  # where the weights are most of the memory


def _shapes(family: Family, case: str, asked: list[str] | None) -> list[str]:
    own = family.own_shapes.get(case)
    standard = own or family.shapes
    return [
        shape
        for shape in dict.fromkeys(asked or standard)
        if shape.count("x") == standard[0].count("x")
        if not (family.fixed or own) or shape in standard
    ]


def select(
    families: list[str], cases: list[str] | None = None, shapes: list[str] | None = None
) -> list[Task]:
    """A family takes those of `shapes` that have its number of extents."""
    tasks = [
        Task(name, case, shape)
        for name, family in FAMILIES.items()
        if name in families
        for case in family.cases
        if cases is None or case in cases
        for shape in _shapes(family, case, shapes)
    ]
    used = {task.case for task in tasks} | {task.shape for task in tasks}
    if unused := [word for word in (cases or []) + (shapes or []) if word not in used]:
        known = dict.fromkeys(case for name in families for case in FAMILIES[name].cases)
        raise ValueError(
            f"no row has {', '.join(unused)}; the cases are {', '.join(known)}, and a shape is "
            "MxN, MxNxK for gemm, or BxSxHxD for attention"
        )
    return tasks


def shares(tasks: list[Task], most: int) -> list[list[Task]]:
    """`tasks`, dealt to workers. Rows that share a slow compilation stay together."""

    def key(task: Task) -> object:
        if task.is_attention:
            return task.case, extents(task.shape)[-1]
        if task.is_training:  # torch.compile starts anew for each shape of the layer
            return task.family, task.shape if task.model == "layer" else task.model
        return task

    groups: dict[object, list[Task]] = {}
    for task in tasks:
        groups.setdefault(key(task), []).append(task)
    dealt, count = list(groups.values()), min(most, len(groups))
    return [[task for group in dealt[i::count] for task in group] for i in range(count)]
