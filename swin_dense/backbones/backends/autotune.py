"""Verification and timing of the backends on a GPU: run once, in a subprocess, and cached."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.logging import print_log

from ...ops.triton.launcher import use_writable_compiler_cache
from ...utils.cache import get_cached_result
from ..spec import SwinSpec, SwinV2Spec

# Mostly compilation. Below the ten-minute collective timeout of the other ranks.
TIMEOUT_SECONDS = 300
# The only candidate of a request that has no backbone options.
HEAD_KERNELS = "head kernels"
_COMMAND = (sys.executable, "-m", "swin_dense.backbones.backends.autotune_worker")
# Signals that do not indicate a kernel failure: Ctrl-C, a scheduler, the OOM killer.
_EXTERNAL_SIGNALS = (signal.SIGINT, signal.SIGTERM, 9)


class KernelSignature(NamedTuple):
    """The backbone arguments that determine how its kernels are compiled."""

    options: str  # JSON: the arguments of a backbone with two blocks of each stage
    window: int
    head_dim: int

    @classmethod
    def from_spec(cls, spec: SwinSpec) -> "KernelSignature":
        heads = list(spec.num_heads[: len(spec.depths)])
        options = {
            "v2": isinstance(spec, SwinV2Spec),
            "embed_dims": spec.embed_dims,
            "depths": [2] * len(heads),
            "num_heads": heads,
            "window_size": spec.window_size,
            "mlp_ratio": spec.mlp_ratio,
            "patch_norm": spec.patch_norm,
        }
        max_head_dim = max(width // count for width, count in zip(spec.widths, heads, strict=True))
        return cls(json.dumps(options), spec.window_size, max_head_dim)


class AutotuneResult(NamedTuple):
    seconds: dict[str, list[float]]  # of each verified backend: inference, then training
    errors: dict[str, str]

    def rank_backends(self, training: bool) -> tuple[str, ...]:
        """Return the verified backends, fastest first, or SDPA if the worker did not run."""
        if not self.seconds and "sdpa" not in self.errors:
            return ("sdpa",)
        return tuple(sorted(self.seconds, key=lambda name: self.seconds[name][training]))

    def format_summary(self, training: bool) -> str:
        """Return the timings and errors as one line for the log."""
        timed = [name for name in self.rank_backends(training) if name in self.seconds]
        times = ", ".join(f"{name} {1000 * self.seconds[name][training]:.1f} ms" for name in timed)
        clauses = [f"{'training' if training else 'inference'} timing: {times}"] if times else []
        return "; ".join(clauses + [f"{name} {error}" for name, error in self.errors.items()])


@functools.cache
def autotune_backends(
    options: str,
    candidates: tuple[str, ...],
    device: torch.device,
    dtype: torch.dtype,
    autocast: bool,
) -> AutotuneResult:
    """Verify and time backends in a subprocess, or return the cached result.

    Args:
        options: `KernelSignature.options`, or "null" for the heads' kernels.
        candidates: run in order, so a crash or a timeout also excludes the later ones.
        autocast: whether `dtype` comes from autocast or from the parameters.
    """
    request = {
        "options": json.loads(options),
        "candidates": candidates,
        "dtype": str(dtype).removeprefix("torch."),
        "autocast": autocast,
    }
    conditions = request | get_environment_versions(device)
    run = functools.partial(_run_worker, request | {"device": str(device)}, conditions["gpu"])
    result = get_cached_result("gpu", conditions, run, seconds=TIMEOUT_SECONDS + 10)
    return AutotuneResult(result["seconds"], result["errors"])


def get_environment_versions(device: torch.device) -> dict[str, Any]:
    """Return the hardware, library and source versions that key the cached result."""
    package = Path(__file__).parents[2]
    sources = sorted([*(package / "ops").rglob("*.py"), *(package / "backbones").rglob("*.py")])
    triton = importlib.util.find_spec("triton")
    return {
        "gpu": torch.cuda.get_device_name(device),
        "capability": torch.cuda.get_device_capability(device),
        "driver": _get_driver_version(),
        "torch": str(torch.__version__),
        "triton": triton and importlib.import_module("triton").__version__,
        "interpreted": os.environ.get("TRITON_INTERPRET") == "1",
        "kernels": hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest(),
    }


def _get_driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=20).stdout[:40]
    return str(torch.version.hip)


def _run_worker(request: dict[str, Any], device_name: str) -> dict[str, Any]:
    subject = "and timing the backbone's backends" if request["options"] else "the heads' kernels"
    print_log(
        f"Checking {subject} on {device_name} in {request['dtype']}. The result is "
        f"cached. This takes up to {TIMEOUT_SECONDS} s; backend='sdpa' skips it.",
        logger="current",
    )
    use_writable_compiler_cache()
    # A notebook may have put this package on `sys.path` at run time.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    # Files, because a compiler process that outlives the worker would keep a pipe open.
    with tempfile.TemporaryDirectory() as directory, open(Path(directory, "log"), "wb") as log:
        report = Path(directory, "report")
        report.touch()
        command = [*_COMMAND, json.dumps(request | {"seconds": TIMEOUT_SECONDS}), str(report)]
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        try:
            status = subprocess.call(command, env=environment, timeout=TIMEOUT_SECONDS, **streams)
            exit_reason = f"crashed with status {status}"
        except subprocess.TimeoutExpired:
            status, exit_reason = 0, f"did not finish in {TIMEOUT_SECONDS} s"
        except OSError as error:
            status, exit_reason = 0, str(error)
        # A killed worker may have written an incomplete last line.
        rows = [json.loads(line) for line in report.read_text().split("\n")[:-1]]
        last_log_line = Path(log.name).read_text(errors="replace").strip().rpartition("\n")[2]
    if not rows:
        message = f"could not start: {last_log_line[:200] or exit_reason}"
        return {"seconds": {}, "errors": {"autotuning": message}, "transient": True}
    # Each candidate has one row when it starts, and a second with its result.
    latest = {row["name"]: row for row in rows}
    return {
        "seconds": {name: row["seconds"] for name, row in latest.items() if "seconds" in row},
        "errors": {
            name: row.get("error", exit_reason)
            for name, row in latest.items()
            if "seconds" not in row
        },
        "transient": -status in _EXTERNAL_SIGNALS or any(row.get("transient") for row in rows),
    }
