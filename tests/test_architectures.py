"""Every kernel compiles for every architecture, and takes the paths that core/gpu.py says it does.

Needs NVRTC, but no GPU.
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from unittest import mock

import pytest

from scripts.benchmarks.cases import FAMILIES, SHAPES
from scripts.tuning.space import call_of
from te_rtc.core.errors import SetupError
from te_rtc.core.gpu import ARCHITECTURES, Feature, Gpu
from te_rtc.core.libraries import MIN_NVRTC, MIN_NVRTC_FOR_CAPABILITY, dotted
from te_rtc.core.plan import Launch
from te_rtc.runtime.compiler import SOURCE_ROOT, compile_kernel, nvrtc_version, sources_of
from tests import backends
from tests.emulator import kind
from tests.emulator.memory import allocate
from tests.samples import SAMPLES

every_gpu = pytest.mark.parametrize("gpu", ARCHITECTURES.values(), ids=lambda gpu: gpu.target)
# Each takes the paths of an older sibling, so only --arch compiles all of its kernels.
SIBLINGS = 86, 87, 103, 110, 121

# The benchmark's cases that are our kernels' own. Attention's masks come at run time.
TUNED = [family for family in FAMILIES.values() if family.shapes == SHAPES]
CASES = [case for family in TUNED for case in family.cases]
SHAPES_OF = dict.fromkeys(CASES, SHAPES) | dict.fromkeys(
    ("fwd", "bwd"), FAMILIES["attention"].shapes
)

ASM = re.compile(r"\b_*asm_*\b")

INSTRUCTIONS = {
    "cvt.rn.satfinite.e4m3x2": Feature.FP8_CONVERSION,
    "cvt.rn.satfinite.e5m2x2": Feature.FP8_CONVERSION,
    "cvt.rn.f16x2.e4m3x2": Feature.FP8_CONVERSION,
    "cp.async.bulk.tensor.2d.shared": Feature.TMA,
    "cp.async.bulk.tensor.2d.global": Feature.TMA,
    "mbarrier.": Feature.TMA,
    "barrier.cluster": Feature.CLUSTERS,
    "st.async": Feature.CLUSTERS,
    "griddepcontrol.wait": Feature.DEPENDENT_LAUNCH,
    "griddepcontrol.launch_dependents": Feature.DEPENDENT_LAUNCH,
    "wgmma.mma_async": Feature.WARPGROUP_MMA,
    "ue8m0x2": Feature.E8M0_CONVERSION,
    "e2m1x2": Feature.E2M1_CONVERSION,
}


def sources(pattern):
    return {file.relative_to(SOURCE_ROOT).as_posix(): file for file in SOURCE_ROOT.rglob(pattern)}


def needs_warpgroups(source):
    return any("ptx::warpgroup_mma" in text for text in sources_of(source).values())


def launches(plan):
    return [step for step in plan.steps if isinstance(step, Launch)]


@cache
def sample_launches(name, gpu):
    """Plans the sample, but runs nothing."""
    found = []

    def record(plan, gpu, arrays, outputs):
        found.extend(launches(plan))
        return {name: allocate(spec.shape, spec.dtype.numpy) for name, spec in outputs.items()}

    with (
        mock.patch.object(kind, "run_plan", record),
        mock.patch.dict(ARCHITECTURES, {gpu.capability: gpu}),
    ):
        SAMPLES[name](backends.emulated(gpu.capability).with_sms(gpu.sms).put)
    assert found, f"the sample {name} launches nothing"
    return found


def all_sample_launches(gpu):
    return [launch for name in SAMPLES for launch in sample_launches(name, gpu)]


@cache
def tuned_launches(case, gpu):
    return [each for shape in SHAPES_OF[case] for each in launches(call_of(case, shape).plan(gpu))]


def all_tuned_launches(gpu):
    return [launch for case in SHAPES_OF for launch in tuned_launches(case, gpu)]


def require_fit(launch, gpu):
    assert launch.shared_bytes <= gpu.shared_bytes, launch.kernel
    assert launch.cluster == 1 or gpu.has(Feature.CLUSTERS), launch.kernel


def require_cubin(launch, gpu):
    assert compile_kernel(launch.kernel, gpu).image.startswith(b"\x7fELF")


def pytest_generate_tests(metafunc):
    """Every sample for the GPU with the most features. Each other takes most of a minute."""
    asked = metafunc.config.getoption("--arch").split(",")
    for name, usual in ("sample_gpu", {100}), ("compiled_gpu", ARCHITECTURES.keys() - SIBLINGS):
        if name in metafunc.fixturenames:
            gpus = [gpu for c, gpu in ARCHITECTURES.items() if c in usual or str(c) in asked]
            metafunc.parametrize(name, gpus, ids=lambda gpu: gpu.target)


@pytest.mark.parametrize("capability", SIBLINGS)
def test_a_sibling_compiles_or_names_the_nvrtc_that_it_needs(capability):
    gpu, floor = ARCHITECTURES[capability], MIN_NVRTC_FOR_CAPABILITY.get(capability, MIN_NVRTC)
    launch = launches(call_of(CASES[0], SHAPES[0]).plan(gpu))[0]
    if nvrtc_version() >= floor:
        require_cubin(launch, gpu)
    else:
        with pytest.raises(SetupError, match=f"install NVRTC {dotted(floor)} or later"):
            compile_kernel(launch.kernel, gpu)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (i % 5 > 0)) for i, name in enumerate(SAMPLES)],
)
def test_sample_compiles(name, sample_gpu):
    for launch in sample_launches(name, sample_gpu):
        require_cubin(launch, sample_gpu)


@every_gpu
def test_samples_and_tuned_kernels_fit(gpu):
    for launch in *all_sample_launches(gpu), *all_tuned_launches(gpu):
        require_fit(launch, gpu)


@pytest.mark.parametrize("source", sorted(sources("*.cu")))
def test_every_kernel_has_a_sample_and_compiles(source, compiled_gpu):
    gpu = compiled_gpu
    gpus = gpu, *ARCHITECTURES.values()  # some kernels serve only some GPUs
    found = [each for g in gpus for each in all_sample_launches(g) if each.kernel.source == source]
    assert found, f"no sample reaches {source}"
    if gpu.has(Feature.WARPGROUP_MMA) or not needs_warpgroups(source):
        tuned = (each for each in all_tuned_launches(gpu) if each.kernel.source == source)
        require_cubin(next(tuned, found[0]), gpu)  # the next test compiles a tuned one anyway


@pytest.mark.parametrize("case", SHAPES_OF)
def test_tuned_kernels_spill_nothing(case, compiled_gpu):
    for launch in tuned_launches(case, compiled_gpu):
        spills = re.findall(r"(\d+) bytes spill", compile_kernel(launch.kernel, compiled_gpu).log)
        assert set(spills) == {"0"}, f"{spills[0]} bytes spill in {launch.kernel}"


@dataclass(frozen=True)
class AsPtx(Gpu):
    """Gives PTX as a forced GPU does, but with all the features of the real one."""

    real: Gpu | None = None

    def has(self, feature):
        return self.real.has(feature)

    @property
    def target(self):
        return self.real.target.replace("sm_", "compute_")


def has_instruction(name, gpu, instruction):
    as_ptx = AsPtx(gpu.capability, gpu.sms, gpu.shared_bytes, forced=True, real=gpu)
    images = (compile_kernel(each.kernel, as_ptx).image for each in sample_launches(name, gpu))
    return any(instruction.encode() in image for image in images)


# Which launches can have a feature's instructions. This saves compiling all the rest.
CANDIDATES = {
    Feature.CLUSTERS: lambda launch: launch.cluster > 1,
    Feature.E8M0_CONVERSION: lambda launch: "MXFP8" in repr(launch.kernel.config),
    Feature.WARPGROUP_MMA: lambda launch: needs_warpgroups(launch.kernel.source),
}


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_instruction_is_where_the_table_says(instruction):
    """Follows one sample. In the others, the assembler refuses what a target lacks."""
    gpus = [gpu for capability, gpu in ARCHITECTURES.items() if capability not in SIBLINGS]
    feature = INSTRUCTIONS[instruction]
    home = ARCHITECTURES[100 if feature.lasts else feature.since]
    if not feature.lasts:
        gpus.append(replace(home, forced=True))
    is_candidate = CANDIDATES.get(feature, lambda launch: True)
    names = (name for name in SAMPLES if any(map(is_candidate, sample_launches(name, home))))
    name = next((name for name in names if has_instruction(name, home, instruction)), None)
    assert name, f"no sample has {instruction}"
    found = [gpu.target for gpu in gpus if has_instruction(name, gpu, instruction)]
    assert found == [gpu.target for gpu in gpus if gpu.has(feature)], name


def test_every_feature_of_the_kernels_has_an_instruction():
    assert set(Feature) - set(INSTRUCTIONS.values()) == {Feature.FP8_GEMM}  # see test_grouped_plans


def test_inline_ptx_is_in_two_files():
    found = [name for name, file in sources("*.cu*").items() if ASM.search(file.read_text())]
    assert sorted(found) == ["common/ptx.cuh", "common/ptx_matrix.cuh"]


def test_kernels_include_only_their_own_headers():
    text = "".join(file.read_text() for file in sources("*.cu*").values())
    included = set(re.findall(r"#\s*include\s*(\S+)", text))
    assert '"common/ptx.cuh"' in included
    assert included <= {f'"{name}"' for name in sources("*.cu*")}


def require_same_kernels(case, gpu, cols, row_counts):
    usual = set(call_of(case, f"16384x{cols}").plan(gpu).kernels)
    for rows in row_counts:
        assert set(call_of(case, f"{rows}x{cols}").plan(gpu).kernels) <= usual, f"{rows}x{cols}"


@every_gpu
@pytest.mark.parametrize("case", CASES)
def test_a_new_row_count_compiles_nothing(case, gpu):
    edges = [2**power + step for power in (1, 3, 5, 7, 9, 11, 16, 24) for step in (-1, 0, 1)]
    for cols in (4096, 4099):
        require_same_kernels(case, gpu, cols, [0, *edges])


@pytest.mark.parametrize("case", [next(iter(family.cases)) for family in TUNED])
def test_rows_up_to_2048_share_their_kernels(case):
    require_same_kernels(case, ARCHITECTURES[90], 4096, range(2049))
