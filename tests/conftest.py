"""The backend fixtures, the GPU marker and the summary of skips.

backend          the reference, the kernels on the CPU and the kernels on the GPU
kernel_backend   each kernel path once, for wide sweeps
gpu_backend      each array library on the GPU
main_loop        PyTorch on the GPU, on its own path and on that of capability 8.0
cuda             a stand-in for the driver
platform         the CPU, then the GPU, as JAX's default device; jax_on_cpu is the first alone
"""

import gc
import os
from collections import Counter
from functools import cache
from pathlib import Path

from scripts.environment import driver_cuda, installed

# The libraries read these when they are first imported.
os.environ.setdefault("TE_RTC_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache/kernels"))
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "PYTEST_XDIST_WORKER" in os.environ:
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
# JAX's tests spend most of their time in XLA's compiler, and these settings halve it.
if not driver_cuda():
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    if (installed("jaxlib") or ())[:2] == (0, 10):  # XLA aborts on a flag that it no longer has
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", flags)

import pytest
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

from te_rtc.cli import app
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.runtime import warmup
from tests import backends, sampling
from tests.stand_in_driver import cuda  # noqa: F401

gc.set_threshold(100_000)  # imports and tracing make millions of objects, and little garbage

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    # Backends hold no state between examples, and an example may have to compile its kernel.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--arch",
        default="",
        metavar="80,89,90",
        help="also run the paths of these compute capabilities on the GPU at hand",
    )
    parser.addoption("--calls", type=int, default=1280, help="random calls to make on the GPU")
    parser.addoption(
        "--full",
        action="store_true",
        help="run every case, as also happens on a GPU and in files that are named",
    )


def _runs_a_sample(config):
    is_named = config.args_source == pytest.Config.ArgsSource.ARGS
    return not (config.getoption("--full") or is_named or driver_cuda())


def pytest_report_header(config):
    return "cases: a sample (--full runs all)" if _runs_a_sample(config) else "cases: all"


@pytest.hookimpl(trylast=True)  # after -k, so that a backend that is asked for gets every case
def pytest_collection_modifyitems(config, items):
    if _runs_a_sample(config):
        kept = sampling.sample(items)
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept


def _forced_backends(config):
    known = {str(capability): capability for capability in ARCHITECTURES}
    asked = dict.fromkeys(filter(None, config.getoption("--arch").split(",")))
    if not asked.keys() <= known.keys():
        raise pytest.UsageError(f"--arch is {','.join(asked)}; choose from {','.join(known)}")
    return [backends.forced(known[name]) for name in asked]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "every_arch: also emulate capabilities 8.9 and 10.0")
    config.addinivalue_line("markers", "one_arch: emulate only capability 9.0")
    config.addinivalue_line("markers", "every_kind: in tests/ops, also run on JAX's host arrays")
    config.addinivalue_line("markers", "min_capability(n): leave out the paths of older GPUs")
    config.addinivalue_line("markers", "divided: its body shares its work out among capabilities")
    config.addinivalue_line("markers", "sweep: without --full, each parameter's value runs once")
    config.addinivalue_line("markers", "slow(*backends): runs there, or anywhere, only with --full")
    _forced_backends(config)


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that PyTorch and JAX made on import


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_stays():
    """Later collections, which the benchmarks and Trainer ask for often, then pass it by."""
    yield
    gc.collect()
    gc.freeze()


def _least_capability(node):
    marker = node.get_closest_marker("min_capability")
    return marker.args[0] if marker else 0


def pytest_generate_tests(metafunc):
    every_arch = metafunc.definition.get_closest_marker("every_arch")
    usual = (90,) if metafunc.definition.get_closest_marker("one_arch") else (80, 90)
    emulated = [backends.emulated(cc) for cc in ((80, 89, 90, 100) if every_arch else usual)]
    forced = _forced_backends(metafunc.config)
    least = _least_capability(metafunc.definition)
    # JAX compiles each call, only to run the same reference. tests/hard_cases covers its part.
    arithmetic = metafunc.definition.path.parent.name == "ops"
    spares_jax = arithmetic and not metafunc.definition.get_closest_marker("every_kind")
    references = [each for each in backends.REFERENCES if each.library != "jax" or not spares_jax]
    choices = {
        "backend": [*references, *emulated, *backends.GPUS, *forced],
        "kernel_backend": [*emulated, backends.GPU_TORCH, *forced],
        "gpu_backend": [*backends.GPUS, *forced],
        "main_loop": [backends.GPU_TORCH, backends.forced(80)],
    }
    for fixture, chosen in choices.items():
        if fixture in metafunc.fixturenames:
            params = [
                pytest.param(each, id=each.name, marks=[pytest.mark.gpu] if each.on_gpu else [])
                for each in chosen
                if (each.forced or least) >= least
            ]
            metafunc.parametrize(fixture, params, indirect=True)


@cache
def _card():
    from te_rtc.runtime import devices

    return devices.get(0).gpu if devices.count() else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _card() is None:
        pytest.skip("no NVIDIA GPU")


def pytest_runtest_teardown():
    warmup.finish()  # or the next test would see a backward pass's kernels being compiled


def _use(request):
    backend = request.param.usable()
    needed = backend.forced or _least_capability(request.node)
    if backend.on_gpu and needed > _card().capability:
        pytest.skip(f"the GPU is older than capability {needed}")
    with backend.activate():
        yield backend


backend = pytest.fixture(_use, name="backend")
kernel_backend = pytest.fixture(_use, name="kernel_backend")
gpu_backend = pytest.fixture(_use, name="gpu_backend")
main_loop = pytest.fixture(_use, name="main_loop")


@pytest.fixture
def invoke():
    """Runs te-rtc in this process, where a test can stand in for the machine."""
    return lambda *args: CliRunner().invoke(
        app, list(map(str, args)), env={"COLUMNS": "1000"}, catch_exceptions=False
    )


def _as_jax_default(backend):
    jax = pytest.importorskip("jax")
    backend.usable()
    with jax.default_device(backend.device):
        yield backend


_JAX_CPU, _JAX_GPU = backends.Jax("cpu"), backends.Jax("gpu", on_gpu=True)


@pytest.fixture(params=[_JAX_CPU, pytest.param(_JAX_GPU, marks=pytest.mark.gpu)], ids=repr)
def platform(request):
    yield from _as_jax_default(request.param)


@pytest.fixture
def jax_on_cpu():
    yield from _as_jax_default(_JAX_CPU)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section(f"{len(skipped)} skipped")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:6}  {reason}")
