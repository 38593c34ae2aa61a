"""Runs checks on a stand-in CUDA device: `python tests/scripts/simulate_gpu.py CHECK...`.

Triton's interpreter is too slow for whole steps, so the reference operators take the place of the
heads' kernels, and the backbone takes the SDPA path.
"""

import os

# The device must be installed before torch's users are imported.
# ruff: noqa: E402
import sys
import tempfile

import standin_gpu

gpu = standin_gpu.install()

import torch

from swin_dense.backbones.backends import selector
from swin_dense.ops.head_operators import HeadOperators, TritonHeadOperators
from tests.helpers import graph_cases

reference = HeadOperators()


def run_on_host(function):
    def run(*arguments):
        capturing, gpu.capturing = gpu.capturing, None
        try:
            return function(*arguments)
        finally:
            gpu.capturing = capturing

    return run


def pool_rois(maps, *arguments):
    pool = reference.create_pool([x.permute(0, 3, 1, 2) for x in maps])
    return pool(*arguments).to(maps[0].dtype)


def add_roi_gradients(gradients, grad, rois, levels, scales, ratio):
    """RoIAlign is linear, so its gradient is the same at any input."""
    for level, (target, scale) in enumerate(zip(gradients, scales, strict=True)):
        own, (batch, height, width, channels) = levels == level, target.shape
        target += torch.ops.torchvision._roi_align_backward(
            grad[own].float().permute(0, 3, 1, 2).contiguous(),
            *(rois[own], scale, *grad.shape[1:3], batch, channels, height, width, ratio, True),
        ).permute(0, 2, 3, 1)


def compute_cross_entropy(*arguments):
    total, counts, gradient = reference.compute_cross_entropy(*arguments)
    return torch.cat([total[None], counts])[:, None], gradient


for name, function in {
    "pool_rois": pool_rois,
    "add_roi_gradients": add_roi_gradients,
    "pool_masks": reference.pool_masks,
    "suppress_boxes": reference.suppress_boxes,
    "assign_boxes": lambda *arguments: reference.assign_boxes(*arguments[:4], arguments[4:]),
    "compute_cross_entropy": compute_cross_entropy,
}.items():
    gpu.kernels[getattr(torch.ops.swin_dense, name).default] = run_on_host(function)
selector._select_head_operators = lambda *_: TritonHeadOperators()
selector._compute_device_ranking = lambda *_: (("sdpa",), "")
graph_cases.KERNELS.clear()


def check_launch_count():
    """A steady step launches little outside its graphs, and synchronizes once."""
    replay = standin_gpu.Graph.replay

    def replay_uncounted(graph):
        tally, gpu.tally = gpu.tally, standin_gpu.Tally()
        replay(graph)
        gpu.tally = tally

    standin_gpu.Graph.replay = replay_uncounted
    for path in (graph_cases.DETECTOR, graph_cases.SEGMENTER):
        workload = graph_cases.Workload(graph_cases.load_config(str(path), {}), amp=True)
        batch = workload.make_batch((64, 96), 2)
        for _ in range(5):
            gpu.tally = standin_gpu.Tally()
            workload.train(batch)
        assert gpu.tally.launches.total() <= 10 and gpu.tally.syncs.total() == 1, vars(gpu.tally)


OTHER_CHECKS = {
    "launch_count": check_launch_count,
    "processes": graph_cases.compare_processes_with_accumulation,
}
for name in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        (graph_cases.CHECKS | OTHER_CHECKS)[name]()
        print("PASSED", name, flush=True)
