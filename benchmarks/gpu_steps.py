"""The backbones and whole steps that `gpu.py` times. Each factory runs in its own process."""

import functools
import itertools
import random

import torch
import torchvision
from peers import MODES, Adapter, get_constructors, run_step
from torch.utils.flop_counter import FlopCounterMode
from whole_model import to_upstream_config

from swin_dense import SwinBackbone, SwinV2Backbone
from swin_dense.benchmark.workload import Workload
from swin_dense.config.loading import load_config
from swin_dense.datasets.transforms.collation import collate_compactly
from swin_dense.utils.containers import iter_dicts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOKE_SIDE = 64
# Whether it is SwinV2, the architecture, and the window.
BACKBONES = {
    "Swin-T": (False, "tiny", 7),
    "SwinV2-T": (True, "tiny", 8),
    "Swin-B, window 12": (False, "base", 12),
}


def build_resnet():
    trunk = torch.nn.Sequential(*list(torchvision.models.resnet50().children())[:-2])
    trunk.to(memory_format=torch.channels_last)
    return Adapter(trunk, lambda layers, x: [x := layer(x) for layer in layers][4:])


def format_row(name, mode, shape):
    return f"{name}, {mode}, {shape[0]}x{shape[2]}x{shape[3]}"


def create_backbone_steps(name, shapes, peers=None, compiled=False):
    """Inference and training steps of the named implementations, or of all and ResNet-50."""
    # Otherwise every process would hold its activations while its backward pass compiles.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    steps = {}
    for shape in shapes:
        constructors = get_constructors(*BACKBONES[name], shape[2:])
        constructors |= {"ResNet-50": build_resnet} if name == "Swin-T" else {}
        images = torch.randn(shape, device=DEVICE)
        for peer in peers or constructors:
            model = constructors[peer]().to(DEVICE)
            model = torch.compile(model, dynamic=False) if compiled else model
            for mode in MODES:
                key = format_row(name, mode, shape), peer + ", compiled" * compiled
                steps[key] = functools.partial(run_step, model, images, mode, "bf16")
    return steps


def create_graphed_backbone_steps(name, shapes):
    """Our backbone inside the caller's own CUDA graph."""
    steps = {}
    for (row, peer), run in create_backbone_steps(name, shapes, ["swin_dense"]).items():
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        # The graph holds only the addresses of the model and the images.
        steps[row, f"{peer}, in a graph"] = lambda graph=graph, _=run: graph.replay()
    return steps


def create_changing_size_steps(shape):
    """Swin-T training on a size that changes at every step, as detection batches do."""
    draw, (batch, _, *sides) = random.Random(0), shape
    sizes = [[32 * draw.randint(side // 53, side // 32) for side in sides] for _ in range(99)]

    def run_next(model, remaining):
        run_step(model, torch.randn(batch, 3, *next(remaining), device=DEVICE), "training", "bf16")

    return {
        ("Swin-T, training, changing sizes", peer): functools.partial(
            run_next, build().to(DEVICE), itertools.cycle(sizes)
        )
        for peer, build in get_constructors(*BACKBONES["Swin-T"], sides).items()
    }


def create_model_steps(name, size, batch_sizes, variant):
    """Training steps of a config, and for batch size 1 its prediction, in bfloat16.

    Args:
        variant: "swin_dense", "swin_dense, eager", "upstream" or "upstream, compiled".
    """
    config = load_config(name, {})
    # A smoke test's tiny images need few boxes.
    for part in iter_dicts(config.model) if max(size) <= SMOKE_SIDE else ():
        part.update({key: 8 for key in ("num", "max_per_img", "nms_pre") if key in part})
    config = to_upstream_config(config) if variant.startswith("upstream") else config
    steps = {}
    for batch_size in batch_sizes:
        workload = Workload(config, amp=True, cuda_graphs=variant == "swin_dense")
        if variant == "upstream, compiled":
            compile_dense_parts(workload.model)
        batch = workload.make_batch(size, batch_size)
        if batch_size == 1:
            workload.fill_detections(batch)
        elif not variant.startswith("upstream"):
            # As our loader's workers do.
            collate_compactly(list, [{"data_samples": x} for x in batch["data_samples"]])
        mode = "prediction" if batch_size == 1 else "training"
        run = workload.infer if batch_size == 1 else workload.train
        steps[format_row(name, mode, (batch_size, 3, *size)), variant] = functools.partial(
            run, batch
        )
    return steps


def compile_dense_parts(model):
    """Compile every part whose shapes are fixed. A whole detector step breaks into 137 graphs."""
    torch._functorch.config.force_non_lazy_backward_lowering = True
    for path, part in model.named_modules():
        if path in ("backbone", "neck", "rpn_head", "roi_head.bbox_head", "roi_head.mask_head"):
            part.forward = torch.compile(part.forward, dynamic=path.endswith("mask_head"))
        elif path in ("decode_head", "auxiliary_head"):
            part.forward = torch.compile(part.forward, dynamic=False)
            part.loss_by_feat = torch.compile(part.loss_by_feat, dynamic=False)


def create_ceiling_steps(side):
    """A large matrix product and a large copy, for the roofline."""
    matrix = torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16)
    source = matrix.repeat(4, 1)
    return {("ceilings", "product"): lambda: matrix @ matrix, ("ceilings", "copy"): source.clone}


def compute_floor(name, shape, mode, ceilings, side):
    """Milliseconds for the products at peak rate, or for each block to move its map twice."""
    is_v2, arch, window = BACKBONES[name]
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        backbone = (SwinV2Backbone if is_v2 else SwinBackbone)(arch, window_size=window)
        maps = backbone(torch.empty(shape))
    moved = sum(8 * depth * x.numel() for depth, x in zip(backbone.spec.depths, maps, strict=True))
    products = counter.get_total_flops() / (2 * side**3) * ceilings["product"]["ms"]
    copies = moved / (16 * side**2) * ceilings["copy"]["ms"]
    return (3 if mode == "training" else 1) * max(products, copies)
