"""Every GPU check and benchmark. Prints Markdown tables, and saves each part's results in --out.

    python benchmarks/gpu.py [PART...] --data DIR [--out DIR]

DIR holds the sample datasets fruits_nuts, camvid, coco, ade20k and semantickitti. `--smoke` runs
the script itself on tiny inputs, on any device.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gpu_runs
import gpu_steps
import torch
from filelock import FileLock
from gpu_workers import measure_steps
from matplotlib.figure import Figure
from peers import MODES, get_constructors
from tables import print_table
from whole_model import UPSTREAM_CONFIGS, get_upstream_config_path

ROOT = Path(__file__).parents[1]
CHECK = ROOT / "benchmarks/gpu_checks.py"
DETECTORS = (
    *("mask_rcnn_swinv2_t", "mask_rcnn_r50", "cascade_mask_rcnn_swin_t_3x", "retinanet_swin_t"),
    *("retinanet_pvtv2_b2", "dino_swin_t", "mask2former_swin_t"),
)
SEGMENTERS = (
    *("upernet_swinv2_t", "upernet_r50", "upernet_deit_s", "semantic_fpn_swin_t"),
    "mask2former_semantic_swin_t",
)
# The models that have speed targets, with their dataset and size.
TARGETS = {"mask_rcnn_swin_t": ("coco", (800, 1344)), "upernet_swin_t": ("ade20k", (512, 512))}
OTHERS = {
    "mask_rcnn_r50": (800, 1344),
    "retinanet_swin_t": (800, 1344),
    "cascade_mask_rcnn_swin_t_3x": (800, 1344),
    "semantic_fpn_swin_t": (512, 512),
    "dino_swin_t": (800, 1344),
    "mask2former_semantic_swin_t": (512, 512),
}


def start_process(name, arguments, args):
    """Run Python in a new session, with its output in the log of this name."""
    paths = [str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
    with (args.out / "logs" / f"{name}.log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            start_new_session=True,
        )


def run_checks(jobs, args):
    """Run the jobs side by side, and report the last line that each prints."""

    def run_job(name):
        process, start = start_process(name, jobs[name], args), time.monotonic()
        try:
            status = "failed" if process.wait(args.timeout) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, 9)
            status = "failed by timeout"
        lines = (args.out / "logs" / f"{name}.log").read_text().strip().splitlines() or [""]
        return [name, status, f"{time.monotonic() - start:.0f}", lines[-1][:300]]

    with ThreadPoolExecutor(args.processes) as pool:
        rows = list(pool.map(run_job, [name for name in jobs if args.matches(name)]))
    print_table(["check", "status", "seconds", "result"], rows)
    return {"checks": rows, "failed": any(row[1] != "passed" for row in rows)}


def check_kernels(args):
    """The first-use checks, the error in bfloat16, and the tests that use a GPU if there is one."""
    cases = itertools.product(("swin", "swinv2", "heads"), ("bf16", "fp32"))
    jobs = {f"first_use_{a}_{b}": [CHECK, "check_first_use", a, b] for a, b in cases}
    tests = ["-m", "pytest", "-q", "--tb=short", "-rf", ROOT / "tests", "-m", "gpu and not slow"]
    jobs["tests"] = [*tests, *(["-k", "flops"] if args.smoke else ["-n", 8])]
    return run_checks(jobs | ({} if args.smoke else {"accuracy": [CHECK, "check_accuracy"]}), args)


def check_families(args):
    """`train`, `test` and `predict` on real data, for each family, precision and launcher."""

    def create_job(name, config, data, steps, *flags):
        flags += ("--image-size", 64, 64) if args.smoke and name != "erwin" else ()
        flags += ("--max-iters", 2 if args.smoke else steps, "--val-every", steps)
        flags += ("--cfg-options", "train_dataloader.num_workers=2")
        return [CHECK, "check_commands", config, args.data / data, args.work_dir / name, *flags]

    jobs = {}
    for config, data in (("mask_rcnn_swin_t", "fruits_nuts"), ("upernet_swin_t", "camvid")):
        for suffix, flags in (
            ("bf16", []),
            ("fp32", ["--no-amp"]),
            ("eager", ["--no-cuda-graphs"]),
        ):
            jobs[f"{config}_{suffix}"] = create_job(f"{config}_{suffix}", config, data, 150, *flags)
    for configs, data in ((DETECTORS, "fruits_nuts"), (SEGMENTERS, "camvid")):
        jobs |= {config: create_job(config, config, data, 15) for config in configs}
    jobs["erwin"] = create_job("erwin", "erwin_semantickitti", "semantickitti", 5)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 1]
    jobs["torchrun"] = launcher + create_job("torchrun", "upernet_swin_t", "camvid", 15)
    return run_checks(jobs, args)


def time_backbones(args):
    """Swin-T and SwinV2-T against their peers, eager and compiled."""
    factories = [partial(gpu_steps.create_ceiling_steps, args.side)]
    for name in ("Swin-T", "SwinV2-T"):
        factories.append(partial(gpu_steps.create_backbone_steps, name, args.shapes))
        if not args.smoke:
            factories.append(partial(gpu_steps.create_graphed_backbone_steps, name, args.shapes))
        peers = get_constructors(*gpu_steps.BACKBONES[name], (1, 1)).keys() - {
            "mmdet",
            "swin_dense",
        }
        for peer, shape in itertools.product(sorted(peers) * args.compile, args.shapes):
            factories.append(partial(gpu_steps.create_backbone_steps, name, [shape], [peer], True))
    results = measure_factories(factories, args)
    for name, shape, mode in itertools.product(("Swin-T", "SwinV2-T"), args.shapes, MODES):
        if (row := gpu_steps.format_row(name, mode, shape)) in results and "ceilings" in results:
            floor = gpu_steps.compute_floor(name, shape, mode, results["ceilings"], args.side)
            results[row]["roofline"] = {"ms": floor}
    return report_timings("backbones", results, args)


def time_steps(args):
    """Mask R-CNN and UPerNet against upstream's, from decoded images to new weights or results."""
    factories = []
    for name, (_, size) in TARGETS.items():
        create = partial(gpu_steps.create_model_steps, name, args.size or size)
        factories += [partial(create, args.batch_sizes, v) for v in ("swin_dense", "upstream")]
        factories.append(partial(create, (1, 2), "swin_dense, eager"))
        factories += [
            partial(create, (n,), "upstream, compiled") for n in args.batch_sizes * args.compile
        ]
    return report_timings("steps", measure_factories(factories, args), args)


def time_others(args):
    """Cases on which nothing was tuned."""
    factories = [
        partial(gpu_steps.create_backbone_steps, "Swin-B, window 12", args.shapes[:1]),
        partial(gpu_steps.create_changing_size_steps, args.shapes[0]),
    ]
    for (name, size), variant in itertools.product(OTHERS.items(), ("swin_dense", "upstream")):
        arguments = name, args.size or size, (1, 2), variant
        factories.append(partial(gpu_steps.create_model_steps, *arguments))
    return report_timings("others", measure_factories(factories, args), args)


def time_runs(args):
    """Whole runs. All start together, and then train one at a time."""
    processes = {}
    with FileLock(args.work_dir / "lock"):
        for (name, (data, _)), package in zip(TARGETS.items(), UPSTREAM_CONFIGS, strict=True):
            stock_tool = Path(package.__file__).parent / ".mim/tools/train.py"
            for batch_size, is_stock in itertools.product(args.batch_sizes[1:], (False, True)):
                label = f"{name}_{batch_size}_{'upstream' if is_stock else 'swin_dense'}"
                if not args.matches(label):
                    continue
                step_count = 2 if args.smoke else (240 if is_stock else 800) // max(batch_size, 3)
                command = gpu_runs.create_command(
                    *(
                        (get_upstream_config_path(package), stock_tool)
                        if is_stock
                        else (name, ROOT / "tools/train.py")
                    ),
                    *(args.data / data, args.work_dir / label, batch_size, step_count // 2 * 2),
                )
                processes[label] = start_process(label, command, args)
        for label, process in processes.items():
            while process.poll() is None and not (args.work_dir / label / "ready").exists():
                time.sleep(0.2)
    results = {}
    for label, process in processes.items():
        process.wait(args.timeout)
        if (path := args.work_dir / label / "result.json").exists():
            results[label] = json.loads(path.read_text())
    rows = [[label, *(f"{x:.1f}" for x in row.values())] for label, row in results.items()]
    print_table(["run", "images/s", "reserved MB"], rows)
    return results | {"failed": len(results) < len(processes)}


def measure_factories(factories, args):
    chosen = [factory for factory in factories if args.matches(repr(factory))]
    return measure_steps(chosen, 1 if args.smoke else args.rounds, args.timeout)


def report_timings(part, results, args):
    """Print a table for each row of `results`, and plot them."""
    rows = {row: columns for row, columns in results.items() if row != "ceilings" and columns}
    figure = Figure(figsize=(13, 2.6 * ((len(rows) + 1) // 2) + 0.1), layout="constrained")
    for index, (row, columns) in enumerate(rows.items(), start=1):
        keys = ("ms", "spread", "busy", "host", "launches", "peak_mb")
        cells = [
            [name, *(f"{x[k]:.2f}" if k in x else "" for k in keys)] for name, x in columns.items()
        ]
        print_table([row, *keys], cells)
        axes = figure.add_subplot((len(rows) + 1) // 2, 2, index, title=row, xlabel="ms")
        colors = ["C1" if name.startswith("swin_dense") else "C0" for name in columns]
        bars = axes.barh(list(columns), [x["ms"] for x in columns.values()], color=colors)
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.margins(x=0.1)
        axes.invert_yaxis()
    figure.savefig(args.out / f"{part}.png", dpi=80)
    return results


PARTS = {
    "kernels": check_kernels,
    "families": check_families,
    "backbones": time_backbones,
    "steps": time_steps,
    "runs": time_runs,
    "others": time_others,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--out", type=Path, default=Path("work_dirs/gpu"))
    parser.add_argument("--only", nargs="+", default=[""], help="cases that contain one of these")
    parser.add_argument("--no-compile", dest="compile", action="store_false")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for a process")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="for the checks")
    parser.add_argument("--smoke", action="store_true")
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.smoke):
        parser.error("no GPU was found")
    args.shapes = [(1, 3, 256, 256)] if args.smoke else [(2, 3, 800, 1344), (16, 3, 512, 512)]
    args.size, args.side = ((gpu_steps.SMOKE_SIDE,) * 2, 64) if args.smoke else (None, 8192)
    args.batch_sizes = (1, 2) if args.smoke else (1, 2, 8)
    args.matches = lambda name: any(word in name for word in args.only)
    (args.out / "logs").mkdir(parents=True, exist_ok=True)
    # The processes already fill the cores.
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    print(torch.cuda.is_available() and torch.cuda.get_device_name(), torch.__version__, flush=True)
    failed = []
    for name in args.parts or PARTS:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as directory:
            args.work_dir = Path(directory)
            try:
                results = PARTS[name](args)
            except Exception:
                results = {"failed": traceback.format_exc()}
                print(results["failed"])
        failed += [name] * bool(results.get("failed"))
        (args.out / f"{name}.json").write_text(json.dumps(results))
        print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
