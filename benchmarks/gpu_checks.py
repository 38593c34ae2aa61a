"""One correctness check of `gpu.py`: `python benchmarks/gpu_checks.py FUNCTION ARGUMENT...`."""

import functools
import json
import sys
import time
from pathlib import Path

import torch

from swin_dense import SwinBackbone, SwinV2Backbone
from swin_dense.backbones.backends.selector import select_head_operators
from swin_dense.cli import main as run_command

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def check_first_use(subject, precision):
    """The check that `backend="auto"` makes, which the kernels should pass and win."""
    images, start = torch.zeros(1, 3, 64, 64, device=DEVICE), time.perf_counter()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"):
        if subject == "heads":
            result = type(select_head_operators(images)).__name__
        else:
            result = (SwinV2Backbone if subject == "swinv2" else SwinBackbone)().describe_backend(
                images
            )
    print(f"{time.perf_counter() - start:.0f} s: {result}")
    assert result.startswith(("the fused Triton kernels", "Triton")) or DEVICE == "cpu"


def check_accuracy():
    """Relative error in bfloat16 against float64, for the outputs and for the gradients."""
    from mmdet.models.backbones import SwinTransformer

    upstream = SwinTransformer(drop_path_rate=0).to(DEVICE)
    for name, parameter in upstream.named_parameters():
        if parameter.dim() == 1 or "table" in name:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    images = torch.randn(2, 3, 416, 666, device=DEVICE)

    def compute_results(model, dtype=torch.float32):
        model.load_state_dict(upstream.state_dict())
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.float32):
            maps = model.to(DEVICE, dtype)(images.to(dtype))
        outputs = torch.cat([x.flatten() for x in maps]).double()
        outputs.mul(torch.arange(len(outputs), device=DEVICE).sin()).sum().backward()
        return outputs.detach(), torch.cat([p.grad.flatten() for p in model.parameters()]).double()

    build = functools.partial(SwinBackbone, drop_path_rate=0)
    expected = compute_results(build(backend="reference"), torch.float64)
    kernels, mmdet = (
        [
            float((a - b).norm() / b.norm())
            for a, b in zip(compute_results(m), expected, strict=True)
        ]
        for m in (build(backend="triton"), upstream)
    )
    print("kernels {:.2e} and {:.2e}; mmdet {:.2e} and {:.2e}".format(*kernels, *mmdet))
    # Two sound ways to round differ by a few percent, and a lost bit doubles the error.
    assert all(a <= 1.25 * b for a, b in zip(kernels, mmdet, strict=True))


def check_commands(config, data, work_dir, *flags):
    """`train`, `test` and `predict`. Prints the losses of each fifth of the run, and the metric."""
    work_dir, metrics = Path(work_dir), Path(work_dir, "metrics.json")
    is_cloud = "erwin" in config
    inputs = sorted(Path(data).rglob("points/*.npy" if is_cloud else "*.[jp][pn]g"))[-6:]
    flags += () if is_cloud else ("--pretrained", "none")
    for command in (
        ["train", config, "--data", data, "--work-dir", work_dir, "--seed", 0, *flags],
        ["test", work_dir / "best.pth", "--data", data, "--out", metrics],
        ["predict", work_dir / "best.pth", *inputs, "--out", work_dir / "predictions"],
    ):
        assert run_command(list(map(str, command))) == 0
    rows = map(json.loads, (work_dir / "history.jsonl").read_text().splitlines())
    losses = torch.tensor([row["train"]["loss"] for row in rows if row.get("train")])
    scores = json.loads(metrics.read_text())
    name = next(key for key in ("coco/bbox_mAP", "coco/segm_mAP", "mIoU") if key in scores)
    log = "".join(path.read_text() for path in work_dir.glob("*/*.log"))
    replayed = "training step runs as a CUDA graph" in log
    means = " ".join(f"{part.mean():.4f}" for part in losses.chunk(5))
    print(f"{'graphs' if replayed else 'eager'}; loss {means}; {name} {scores[name]:.4g}")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
