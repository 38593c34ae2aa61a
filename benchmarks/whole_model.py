"""Time the packaged configs against upstream: `python benchmarks/whole_model.py [PART...]`.

PART is steps (the optimization targets), others (cases that were not tuned), parts (the gain of
each optimized module), masks, loader or start-up. `gpu.py` times the steps on a GPU.
"""

import argparse
import copy
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# As the commands do.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import mmdet
import mmseg
import torch
from mmengine import Config
from tables import print_table

from swin_dense import SwinBackbone
from swin_dense.benchmark.measurement import get_device_name
from swin_dense.benchmark.memory import measure_peak_bytes
from swin_dense.benchmark.workload import Workload
from swin_dense.config.loading import load_config
from swin_dense.heads import use_upstream_modules
from swin_dense.utils.containers import iter_dicts
from swin_dense.utils.timing import time_interleaved

ON_GPU = torch.cuda.is_available()
FULL, CROP = (800, 1344), (512, 512)
# Config, size, training batch, and what else differs.
TARGETS = [("mask_rcnn_swin_t", FULL, 2, {}), ("upernet_swin_t", CROP, 2, {})]
FURTHER_TARGETS = [
    ("retinanet_swin_t", FULL, 1, {}),
    ("cascade_mask_rcnn_swin_t_3x", FULL, 1, {}),
    ("semantic_fpn_swin_t", CROP, 2, {}),
]
OTHERS = [
    ("mask_rcnn_swin_t", (224, 288), 1, {"classes": 3, "objects": 1}),
    ("mask_rcnn_swin_t", (480, 640), 1, {"classes": 1200, "objects": 200}),
    ("mask_rcnn_r50", (416, 608), 2, {}),
    ("retinanet_r50", (416, 608), 2, {}),
    ("dino_swin_t", (320, 416), 1, {}),
    ("upernet_swin_t", (97, 129), 2, {"classes": 3}),
    ("upernet_swinv2_t", (200, 330), 3, {"classes": 3}),
    ("mask2former_semantic_swin_t", (256, 256), 2, {}),
]
ABLATIONS = {
    "mask_rcnn_swin_t": ("FPN", "RPNHead", "MaxIoUAssigner", "SingleRoIExtractor", "FCNMaskHead"),
    "upernet_swin_t": ("UPerHead", "FCNHead", "EncoderDecoder"),
}
UPSTREAM_CONFIGS = {
    mmdet: "swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py",
    mmseg: "swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py",
}


def get_upstream_config_path(package):
    return Path(package.__file__).parent / ".mim/configs" / UPSTREAM_CONFIGS[package]


def to_upstream_config(config):
    """Return `config` with upstream modules and optimizer. Upstream has no SwinV2, which stays."""
    upstream = copy.deepcopy(config)
    use_upstream_modules(upstream.model)
    backbone = upstream.model.backbone
    if backbone.type == "SwinBackbone":
        package = mmdet if upstream.default_scope == "mmdet" else mmseg
        upstream.model.backbone = Config.fromfile(get_upstream_config_path(package)).model.backbone
        upstream.model.backbone.out_indices = backbone.get("out_indices", (0, 1, 2, 3))
    elif backbone.type == "swin_dense.models.resnet.ResNet":
        backbone.type = "ResNet"
    if upstream.optim_wrapper.optimizer.type == "AdamW":
        upstream.optim_wrapper.optimizer.fused = None
    return upstream


def time_configs(configs, size, images, rounds, objects=7, memory=False):
    """The same weights and inputs in each. Returns test times, training times and peaks."""
    workloads = {name: Workload(config, amp=ON_GPU) for name, config in configs.items()}
    weights = next(iter(workloads.values())).model.state_dict()
    tests, steps = {}, {}
    for name, workload in workloads.items():
        workload.model.load_state_dict(weights)
        image = workload.make_batch(size, 1)
        workload.fill_detections(image)
        tests[name] = functools.partial(workload.infer, image)
        steps[name] = functools.partial(workload.train, workload.make_batch(size, images, objects))
    times = time_interleaved(tests, rounds, seconds=4), time_interleaved(steps, rounds, seconds=4)
    peaks = {
        name: measure_peak_bytes(steps[name], workload.device) + workload.get_resident_bytes()
        for name, workload in (workloads.items() if memory else ())
    }
    return *times, peaks


def compare_with_upstream(cases, rounds, memory):
    rows = []
    for name, size, images, other in cases:
        config = load_config(name, {})
        for sub_config in iter_dicts(config.model):
            if "num_classes" in sub_config and "classes" in other:
                sub_config["num_classes"] = other["classes"]
        configs = {"optimized": config, "upstream": to_upstream_config(config)}
        *times, peaks = time_configs(configs, size, images, rounds, other.get("objects", 7), memory)
        suffix = "".join(f", {key} {value}" for key, value in other.items())
        rows.append([f"`{name}`, {size[0]}x{size[1]}, batch {images}{suffix}"])
        for optimized, upstream in map(dict.values, times):
            rows[-1] += [
                str(optimized),
                str(upstream),
                f"{upstream.median / optimized.median:.2f}x",
            ]
        if memory:
            optimized, upstream = peaks.values()
            rows[-1].append(
                f"{optimized / 1e6:.0f} of {upstream / 1e6:.0f} ({optimized / upstream:.0%})"
            )
    header = ["", "test", "upstream", "gain", "training", "upstream", "gain"]
    print_table(header + ["peak training MB"] * memory, rows)


def measure_ablations(rounds):
    rows = []
    for name, size, images, _ in TARGETS:
        configs = {"all": load_config(name, {})}
        for type_name in ABLATIONS[name]:
            configs[type_name] = load_config(name, {})
            for sub_config in iter_dicts(configs[type_name].model):
                if sub_config.get("type") == f"swin_dense.heads.{type_name}":
                    sub_config["type"] = type_name
        times = time_configs(configs, size, images, rounds)[:2]
        rows += [
            [
                f"`{type_name}`",
                *(f"{t[type_name].median / t['all'].median - 1:+.0%}" for t in times),
            ]
            for type_name in ABLATIONS[name]
        ]
    print_table(["With upstream's", "test step", "training step"], rows)


MASK_SCRIPT = """
import re, sys, time, torch, mmengine, swin_dense
from mmdet.registry import MODELS
from swin_dense.evaluation.detection import DetectionMetric
def read_status_bytes(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
head = MODELS.build(dict(type=sys.argv[1], num_classes=1))
metric, limits = DetectionMetric(), mmengine.ConfigDict(mask_thr_binary=0.5)
corners = torch.rand(100, 2, generator=torch.Generator().manual_seed(0)) * 1500
boxes = torch.cat([corners, corners + torch.linspace(30, 1500, 100)[:, None]], 1)
boxes[0] = torch.tensor([0, 0, 4000, 3000])
disc = 12 - (torch.cartesian_prod(*[torch.arange(28.0)] * 2) - 14).norm(dim=1)
meta, labels = dict(ori_shape=(3000, 4000), scale_factor=(1, 1)), torch.zeros(100).long()
before, start = read_status_bytes("VmRSS"), time.perf_counter()
masks = head._predict_by_feat_single(
    disc.view(28, 28).expand(100, 1, 28, 28), boxes, labels, meta, limits, rescale=True)
instances = dict(bboxes=boxes, scores=labels, labels=labels, masks=masks)
metric.process(None, [dict(meta, img_id=0, instances=[], pred_instances=instances)])
peak = read_status_bytes("VmHWM")
print(f"{(peak - before) / 1e6:.0f} {time.perf_counter() - start:.2f}")
"""


def measure_mask_pasting():
    rows = []
    for type_name in ("swin_dense.heads.FCNMaskHead", "FCNMaskHead"):
        output = subprocess.check_output([sys.executable, "-c", MASK_SCRIPT, type_name], text=True)
        rows.append([f"`{type_name}`", *output.split()[-2:]])
    print_table(["100 masks at 4000x3000, pasted and encoded", "MB added", "seconds"], rows)


def get_data_options(package, root):
    """Return the cfg-options that point a config at a copy of its dataset in `root`."""
    options = [f"{name}_dataloader.dataset.data_root={root}/" for name in ("train", "val", "test")]
    annotations = f"val_evaluator.ann_file={root}/annotations/instances_val2017.json"
    return options + [annotations] * (package is mmdet)


FIRST_STEP = """
import os, runpy, sys, mmengine.model
mmengine.model.BaseModel.train_step = lambda *_, **__: os.killpg(0, 9)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def measure_startup(data_roots, rounds):
    """From the command to the first batch reaching the model, with local backbone weights."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        weights = {f"backbone.{k}": v for k, v in SwinBackbone().state_dict().items()}
        torch.save(weights, f"{directory}/swin.pth")

        def launch(tool, config, options):
            command = [sys.executable, "-c", FIRST_STEP, tool, config, "--cfg-options", *options]
            command += [f"model.backbone.init_cfg.checkpoint={directory}/swin.pth"]
            command += ["--work-dir", tempfile.mkdtemp(dir=directory)]
            process = subprocess.run(
                command, capture_output=True, text=True, start_new_session=True
            )
            assert process.returncode == -9, process.stderr

        for (name, *_), package, root in zip(TARGETS, UPSTREAM_CONFIGS, data_roots, strict=True):
            options = get_data_options(package, root)
            tool = Path(package.__file__).parent / ".mim/tools/train.py"
            unconverted = ["model.backbone.convert_weights=False"] * (package is mmdet)
            optimized = Path(__file__).parents[1] / "tools/train.py", name, options
            upstream = tool, get_upstream_config_path(package), options + unconverted
            commands = {"optimized": optimized, "upstream": upstream}
            times = time_interleaved(
                {k: functools.partial(launch, *v) for k, v in commands.items()}, rounds
            )
            rows.append([f"`{name}`", *map(str, times.values())])
    print_table(["Start-up, ms", "swin_dense", "upstream"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["steps", "others"])
    parser.add_argument("--rounds", type=int, default=20 if ON_GPU else 3)
    parser.add_argument("--coco", default="data/coco", help="for start-up")
    parser.add_argument("--ade20k", default="data/ade/ADEChallengeData2016")
    parser.add_argument("--no-memory", action="store_true", help="for steps")
    args = parser.parse_args()
    data_roots = args.coco, args.ade20k
    runs = {
        "steps": lambda: compare_with_upstream(
            TARGETS + FURTHER_TARGETS, args.rounds, memory=not args.no_memory
        ),
        "others": lambda: compare_with_upstream(OTHERS, args.rounds, memory=False),
        "parts": lambda: measure_ablations(args.rounds),
        "masks": measure_mask_pasting,
        "start-up": lambda: measure_startup(data_roots, args.rounds),
    }
    print(get_device_name(torch.device("cuda" if ON_GPU else "cpu")), "\n")
    for name in args.parts:
        runs[name]()


if __name__ == "__main__":
    main()
