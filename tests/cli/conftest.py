import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def spawn():
    """Runs te-rtc in a process of its own, in which the packages in `without` do not import."""

    def run(*args, without=(), **variables):
        program = (
            f"import runpy, sys; sys.modules.update(dict.fromkeys({without!r}));"
            "runpy.run_module('te_rtc')"
        )
        return subprocess.run(
            [sys.executable, "-c", program, *args],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "COLUMNS": "1000", **variables},
            capture_output=True,
            text=True,
        )

    return run
