"""Run compute-sanitizer's tools, side by side, on a small case of every kernel."""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.checks import processes
from scripts.checks.record import Sanitized

TOOLS = ("memcheck", "racecheck", "synccheck")
MANGLED_NAMESPACE = "_ZN2te"
CHECKED = "kernels checked: "
FOUND_ERRORS = 86  # an exit status that neither Python nor a signal gives


def find() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def command(program: str, tool: str, *arguments: str) -> list[str]:
    options = ["--tool", tool, "--kernel-name", f"kns={MANGLED_NAMESPACE}"]
    options += ["--error-exitcode", str(FOUND_ERRORS), "--print-limit", "5"]
    options += ["--show-backtrace", "device"]
    options += ["--report-api-errors", "no"]  # libraries probe the driver with calls that fail
    if tool == "memcheck":
        options += ["--padding", "4096"]  # or an overrun could land in the next buffer
    return [program, *options, sys.executable, "-m", "scripts.checks.samples", *arguments]


def judge(status: int | None, log: str) -> tuple[str, int]:
    """The result, and how many kernels it rests on."""
    match = re.search(rf"^{CHECKED}(\d+)$", log, re.MULTILINE)
    kernels = int(match[1]) if match else 0
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)", log)
    if status is None:
        return "timed out", kernels
    if status == FOUND_ERRORS or (summary and int(summary[1])):
        return "errors", kernels
    if status or not summary:
        return "did not run through", kernels
    return ("clean" if kernels else "checked no kernel"), kernels


def excerpt(log: str, lines: int = 14) -> str:
    """The first and last reports, each after the name of the sample that caused it."""
    kept = re.sub(r"^sample .*\n(?=sample )", "", log, flags=re.MULTILINE).splitlines()
    if len(kept) > 2 * lines:
        kept[lines:-lines] = ["..."]
    return "\n".join(line[:200] for line in kept)


def run(program: str, capabilities: list[int], folder: Path, seconds: float) -> list[Sanitized]:
    def launch(name: str, tool: str, *arguments: str) -> tuple[int | None, str]:
        path = folder / f"{name}.log"
        with path.open("w") as output:
            status = processes.run(command(program, tool, *arguments), seconds, output)
        return status, path.read_text(errors="replace")

    with ThreadPoolExecutor(max_workers=8) as pool:
        control = pool.submit(launch, "planted", "memcheck")
        runs = {
            (tool, capability): pool.submit(
                launch,
                f"{tool}-{capability}",
                tool,
                f"--capability={capability}",
                f"--start={index / len(TOOLS)}",
            )
            for capability in capabilities
            for index, tool in enumerate(TOOLS)
        }
    # A clean run means something only if the same options catch a fault.
    control_status, control_log = control.result()
    alert = judge(control_status, control_log)[0] == "errors" and "overrun" in control_log
    if not alert:
        print(f"--- the planted fault went unseen\n{excerpt(control_log)}")
    results = []
    for (tool, capability), future in runs.items():
        status, log = future.result()
        result, kernels = judge(status, log)
        if result != "clean":
            print(f"--- {tool}, capability {capability}\n{excerpt(log)}")
        elif not alert:
            result = "unproven"
        results.append(Sanitized(tool=tool, capability=capability, kernels=kernels, result=result))
    return results
