"""Running Python in a subprocess."""

import os
import subprocess
import sys


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


def assert_runs(*arguments, **environment):
    result = run_python(*arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout
