"""Run a command from the repository's root, under a time limit."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 10


def run(command: list[str], seconds: float, output: IO[str] | None = None) -> int | None:
    """The exit status, or None after a time-out. None of the command's processes outlives this."""
    process = subprocess.Popen(
        command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT, process_group=0
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # on which pytest reports what it has
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
