"""Builds the wheel and checks its contents. Then installs te_rtc outside the checkout, from the
wheel and from a git URL of HEAD, and runs the demo from each."""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from environment import ROOT, cuda_major, share_packages


def build(folder: Path) -> Path:
    """By way of the source distribution, so that it is checked too."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    return wheel


def check_contents(wheel: Path) -> None:
    """The package and the text of cuda_src, and nothing else."""
    expected = {
        prefix + path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
        for prefix, folder in (("", "te_rtc"), ("te_rtc/", "cuda_src"))
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
        found = {name: archive.read(name).decode("utf-8") for name in names}
    if wrong := sorted({name for name, _ in expected.items() ^ found.items()}):
        sys.exit(f"missing from the wheel, changed or out of place in it: {', '.join(wrong)}")


def check_install(url: str, folder: Path) -> None:
    venv.create(folder, with_pip=True, symlinks=True)
    variables = {**os.environ, "TE_RTC_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": ""}
    variables["OPENBLAS_NUM_THREADS"] = "1"  # the two installs share the cores

    def run(program: str, *args: str) -> None:
        subprocess.run([folder / "bin" / program, *args], cwd=folder, env=variables, check=True)

    # First alone, where an undeclared dependency would show. CUDA's large wheels are then shared.
    run("pip", "install", "--quiet", f"te-rtc @ {url}")
    run("te-rtc", "info")
    share_packages(folder)
    run("pip", "install", "--quiet", f"te-rtc[cu{cuda_major()}] @ {url}")
    run("te-rtc", "demo")
    if not any((folder / "cache").glob("*.kernel")):
        sys.exit(f"the demo compiled no kernel when installed from {url}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wheel = build(folder / "dist")
        check_contents(wheel)
        url = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # older pips want a host
        places = folder / "from-wheel", folder / "from-git"
        with ThreadPoolExecutor() as pool:
            list(pool.map(check_install, (wheel.as_uri(), url), places))


if __name__ == "__main__":
    main()
