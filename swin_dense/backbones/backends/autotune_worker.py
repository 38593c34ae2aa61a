"""The subprocess of `autotune`, which verifies and times backends on a device.

python -m swin_dense.backbones.backends.autotune_worker REQUEST_JSON REPORT_FILE
"""

import faulthandler
import functools
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...utils.timing import time_interleaved
from ..swin import Swin, SwinV2
from .head_check import HeadKernelChecker

# Batch, height and width. Both need padding in every stage. In the first, late maps are smaller
# than a window. The second is large enough that a program takes several windows, and is timed.
INPUT_SHAPES = ((3, 101, 149), (2, 601, 805))
# The reference's memory grows with the window's area, so larger windows get a smaller image.
_MAX_FULL_SIZE_WINDOW = 12
ROUNDS = 7
# A backend's error against float32 may be this many times the reference's, plus a tolerance.
_ERROR_RATIO = 3
_TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 2e-3, "bfloat16": 1e-2}


class AutotuneWorker:
    """Verifies and times backends on a small backbone with the requested kernel signature."""

    def __init__(self, request: dict[str, Any]) -> None:
        options = dict(request["options"])
        self.device, self.dtype = torch.device(request["device"]), getattr(torch, request["dtype"])
        self.autocast, self.tolerance = request["autocast"], _TOLERANCES[request["dtype"]]
        torch.manual_seed(0)
        backbone = (SwinV2 if options.pop("v2") else Swin)(**options, drop_path_rate=0.3)
        self.backbone = randomize_parameters(backbone).to(self.device)
        self.parameter_dtype = torch.float32 if self.autocast else self.dtype
        scale = min(1, _MAX_FULL_SIZE_WINDOW / options["window_size"])
        self.inputs = [
            torch.randn(batch, 3, round(height * scale), round(width * scale)).to(self.device)
            for batch, height, width in INPUT_SHAPES
        ]

    @functools.cached_property
    def expected_results(self) -> list[dict[str, Tensor]]:
        exact_dtype = torch.promote_types(self.dtype, torch.float32)
        return self.compute_results("reference", exact_dtype, autocast=False)

    @functools.cached_property
    def reference_errors(self) -> dict[str, float]:
        return self.compute_errors("reference")

    def find_error(self, name: str) -> str | None:
        """Describe the first output or gradient of backend `name` that exceeds its tolerance."""
        for key, error in (self.compute_errors(name) if name != "reference" else {}).items():
            if not error <= _ERROR_RATIO * self.reference_errors[key] + self.tolerance:
                return f"is wrong by {error:.1e} in {key}"
        return None

    def compute_errors(self, name: str) -> dict[str, float]:
        """Return the relative error of each output and gradient of backend `name`."""
        results = self.compute_results(name, self.parameter_dtype, self.autocast)
        cases = zip(self.inputs, results, self.expected_results, strict=True)
        return {
            f"{key} at {tuple(images.shape)}": float(
                (actual[key] - expected[key]).norm() / expected[key].norm().clamp(min=1e-30)
            )
            for images, actual, expected in cases
            for key in expected
        }

    def compute_results(
        self, name: str, parameter_dtype: torch.dtype, autocast: bool
    ) -> list[dict[str, Tensor]]:
        """Return the flattened outputs and gradients of backend `name`, for each input."""
        self.backbone.to(parameter_dtype).selector.forced = name
        per_input = []
        # A neck returns its gradients in either layout.
        layouts = torch.contiguous_format, torch.channels_last
        for images, layout in zip(self.inputs, layouts, strict=True):
            torch.manual_seed(1)
            groups: dict[str, list[Tensor]] = defaultdict(list)
            for training in (False, True):
                outputs = self.forward(images.to(parameter_dtype), training, autocast)
                for index, output in enumerate(outputs):
                    groups[f"output {index}"].append(output.detach())
            grad_outputs = [torch.randn(out.shape, device=self.device) / 16 for out in outputs]
            grad_outputs = [
                s.to(out, memory_format=layout)
                for s, out in zip(grad_outputs, outputs, strict=True)
            ]
            names, parameters = zip(*self.backbone.named_parameters(), strict=True)
            gradients = torch.autograd.grad(outputs, parameters, grad_outputs)
            for key, gradient in zip(names, gradients, strict=True):
                # Pooled across layers, because one small tensor's error is too noisy.
                groups[re.sub(r".*(logit_scale|cpb_mlp)", r"\1", key)].append(gradient)
            per_input.append(
                {
                    key: torch.cat([t.flatten().cpu() for t in ts]).double()
                    for key, ts in groups.items()
                }
            )
        return per_input

    def forward(self, images: Tensor, training: bool, autocast: bool) -> tuple[Tensor, ...]:
        precision = torch.autocast(self.device.type, self.dtype if autocast else None, autocast)
        with torch.set_grad_enabled(training), precision:
            return self.backbone.train(training)(images)

    def measure_seconds(self, name: str) -> list[float]:
        """Return the median seconds of an inference step and of a training step."""
        self.backbone.to(self.parameter_dtype).selector.forced = name
        run = functools.partial(self.forward, self.inputs[-1].to(self.parameter_dtype))

        def train() -> None:
            outputs = run(True, self.autocast)
            torch.autograd.grad(outputs, list(self.backbone.parameters()), outputs)

        steps = {"inference": lambda: run(False, self.autocast), "training": train}
        return [timing.median for timing in time_interleaved(steps, ROUNDS).values()]


def randomize_parameters[Module: torch.nn.Module](backbone: Module) -> Module:
    """Randomize in place. Zero biases, tables and norms would hide padding and mask errors."""
    with torch.no_grad():
        for name, parameter in backbone.named_parameters():
            if name.endswith("logit_scale"):
                parameter.uniform_(0, 2.5)
            elif parameter.dim() == 1 or "table" in name:
                parameter.normal_(float(name.endswith("weight")), 0.3)
            else:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
    return backbone


def main() -> None:
    request, report = json.loads(sys.argv[1]), Path(sys.argv[2])
    # Exit even if the parent process is killed.
    faulthandler.dump_traceback_later(request["seconds"] + 10, exit=True)
    # The reference result must not use TF32.
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    if request["device"].startswith("cuda"):
        torch.cuda.set_device(request["device"])
    worker = AutotuneWorker(request) if request["options"] else HeadKernelChecker(request)
    if isinstance(worker, AutotuneWorker):
        _ = worker.reference_errors

    def write_row(name: str, **row: Any) -> None:
        with report.open("a") as file:
            file.write(json.dumps({"name": name, **row}) + "\n")

    for name in request["candidates"]:
        write_row(name)
        try:
            if message := worker.find_error(name):
                write_row(name, error=message)
            else:
                write_row(name, seconds=worker.measure_seconds(name))
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200]}"
            is_transient = isinstance(error, torch.OutOfMemoryError | OSError)
            write_row(name, error=f"failed with {cause}", transient=is_transient)


if __name__ == "__main__":
    main()
