"""Checks that te_rtc installs beside PyTorch and JAX, and replaces nothing that they brought.

    check_installs.py resolve           every framework release on every Python; installs nothing
    check_installs.py install CORNER    a real install in a temporary folder, and a smoke test

Needs uv, which is in the dev extra, and no GPU.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = ("3.11", "3.12", "3.13")
FLOORS = {"torch": (2, 8), "jax[cuda12]": (0, 10), "jax[cuda13]": (0, 10)}
EXTRAS = {12: "cu12,cudnn", 13: "cu13,cudnn-cu13"}
SMOKE_TESTS = ("test_smoke.py", "*/test_*private.py", "interop/test_jax_sharding.py")

Pins: TypeAlias = dict[str, str]  # versions by package name


class Corner(NamedTuple):
    python: str
    frameworks: tuple[str, ...]


CORNERS = {
    "oldest": Corner("3.11", ("torch==2.8.0", "jax==0.10.0")),
    "middle": Corner("3.12", ("torch==2.11.0", "jax==0.11.2")),
    "newest": Corner(PYTHONS[-1], ("torch", "jax")),
}


class Failure(Exception):
    pass


def output_of(*command: str | Path, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def uv(*args: str | Path, stdin: str = "") -> str:
    return output_of(sys.executable, "-m", "uv", *args, stdin=stdin)


def pins_in(text: str) -> Pins:
    return dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", text))


def resolve(python: str, *requirements: str) -> Pins:
    target = "--python-version", python, "--python-platform", "x86_64-manylinux_2_28"
    return pins_in(
        uv("pip", "compile", "-", "--no-python-downloads", *target, stdin="\n".join(requirements))
    )


def cuda_major(pins: Pins) -> int:
    """That of a framework's wheels. Only cuDNN's has it in its name under both."""
    found = [major for major in EXTRAS if f"nvidia-cudnn-cu{major}" in pins]
    if len(found) != 1:
        raise Failure(f"no one extra suits these packages: {', '.join(pins)}")
    return found[0]


def within_cupys_limit(pins: Pins, python: str) -> Pins:
    """CuPy does not take a new series of NumPy at once, so NumPy may step back to its limit."""
    if "numpy" not in pins:
        return pins
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extra = project["optional-dependencies"][f"cu{cuda_major(pins)}"]
    (cupy,) = (requirement for requirement in extra if requirement.startswith("cupy-"))
    return pins | {"numpy": resolve(python, cupy, f"numpy<={pins['numpy']}")["numpy"]}


def require_undisturbed(before: Pins, after: Pins) -> None:
    if changed := [
        f"{n} {before[n]} -> {after.get(n)}" for n in before if after.get(n) != before[n]
    ]:
        raise Failure(f"te_rtc replaces {', '.join(changed)}")
    if {"nvidia-cublas", "nvidia-cublas-cu12"} <= after.keys():
        raise Failure("te_rtc brings a second CUDA version")


def require_readme_suits(newest_torch: Pins) -> None:
    command = re.search(r'pip install "\.\[(\w+)', (ROOT / "README.md").read_text("utf-8"))
    extra = f"cu{cuda_major(newest_torch)}"
    if not command or command[1] != extra:
        raise Failure(
            f"PyTorch {newest_torch['torch']} needs {extra} in the README's first command"
        )


def releases(framework: str, python: str) -> Iterator[Pins]:
    """What each brings: the floor, and the last release of each series that this Python can get."""
    newest, (major, first) = resolve(python, framework), FLOORS[framework]
    version = newest[framework.partition("[")[0]]
    if not version.startswith(f"{major}."):
        raise Failure(f"{framework} has reached {version}; extend this script to its new series")
    older = [f"{major}.{minor}.*" for minor in range(first, int(version.split(".")[1]))]
    seen = []
    for wanted in (f"{major}.{first}.0", *older, version):
        if (pins := resolve(python, f"{framework}=={wanted}")) not in seen:
            seen.append(pins)
            yield pins


def check_resolution() -> None:
    """With every package that the framework brought held at its version."""
    require_readme_suits(resolve(PYTHONS[-1], "torch"))
    for framework in FLOORS:
        for python in PYTHONS:
            for brought in releases(framework, python):
                before = within_cupys_limit(brought, python)
                extras = EXTRAS[cuda_major(before)]
                version = before[framework.partition("[")[0]]
                print(f"Python {python}, {framework} {version}, .[{extras}]: ", end="", flush=True)
                held = (f"{name}=={version}" for name, version in before.items())
                require_undisturbed(before, resolve(python, f".[{extras}]", *held))
                print("resolves")


def interpreter(version: str, folder: Path) -> str:
    """One that is installed, or else conda-forge's. Given only a version, uv downloads its own."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    if found := sorted(pyenv.glob(f"versions/{version}.*/bin/python")):
        return str(found[-1])
    if shutil.which(f"python{version}") or not shutil.which("micromamba"):
        return version
    output_of("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", f"python={version}")
    return str(folder / "bin/python")


def check_install(corner: Corner, folder: Path) -> None:
    """uv installs the frameworks, as it is quicker. pip installs te_rtc, as in the README."""
    python = folder / "venv/bin/python"
    uv("venv", "--python", interpreter(corner.python, folder / "python"), folder / "venv")
    uv("pip", "install", "--python", python, "pip", *corner.frameworks)
    before = pins_in(uv("pip", "freeze", "--python", python))
    extras = EXTRAS[cuda_major(before)]
    print(f"Python {corner.python}, torch {before['torch']}, jax {before['jax']}, .[{extras}]")
    if "torch" in corner.frameworks:
        require_readme_suits(before)

    output_of(python, "-m", "pip", "install", "--no-compile", f".[{extras}]")
    after = pins_in(uv("pip", "freeze", "--python", python))
    require_undisturbed(within_cupys_limit(before, corner.python), after)
    output_of(python, "-m", "pip", "check")

    uv("pip", "install", "--python", python, "hypothesis", "pytest")
    tests = [path for pattern in SMOKE_TESTS for path in (ROOT / "tests").glob(pattern)]
    variables = {**os.environ, "TE_RTC_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": ""}
    for command in (["te_rtc", "info"], ["te_rtc", "demo"], ["pytest", "-q", *tests]):
        sys.stdout.flush()
        if subprocess.run([python, "-m", *command], cwd=folder, env=variables).returncode:
            raise Failure(f"{command[0]} {command[1]} failed, for the reason above")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("resolve", help="resolve every framework release on every Python")
    install = commands.add_parser("install", help="install one corner, and run a smoke test")
    install.add_argument("corner", choices=CORNERS)
    args = parser.parse_args()
    try:
        if args.command == "resolve":
            check_resolution()
        else:
            with tempfile.TemporaryDirectory() as folder:
                check_install(CORNERS[args.corner], Path(folder))
    except Failure as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
