"""Training images a second from one loader worker: ours and OpenMMLab's, taking turns.

python benchmarks/loader.py COCO_ROOT ADE20K_ROOT
"""

import functools
import sys
import time

import cv2
import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, init_default_scope
from tables import print_table

from swin_dense.config.loading import load_config
from swin_dense.datasets.transforms.acceleration import accelerate_pipeline
from swin_dense.datasets.transforms.collation import collate_compactly
from swin_dense.engine.runner.loops import SeededBatch
from swin_dense.utils.timing import time_interleaved

IMAGE_COUNT, BATCH_SIZE, ROUNDS = 160, 2, 7


def create_loader(config, is_optimized):
    dataset, collate = DATASETS.build(config.train_dataloader.dataset), pseudo_collate
    if is_optimized:
        accelerate_pipeline(dataset)
        collate = functools.partial(collate_compactly, collate)
    pairs = (np.arange(IMAGE_COUNT) % len(dataset)).reshape(-1, BATCH_SIZE).tolist()
    return torch.utils.data.DataLoader(
        dataset,
        batch_sampler=[SeededBatch(tuple(pair), seed) for seed, pair in enumerate(pairs)],
        collate_fn=lambda items: (collate(items), time.process_time()),
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def run_epoch(loader, cpu_seconds):
    """Append the worker's mean CPU time for an image, in all its threads, to `cpu_seconds`."""
    clocks = [clock for _, clock in loader]
    cpu_seconds.append(np.diff(clocks).mean() / BATCH_SIZE)


def main():
    # As in the configs.
    cv2.setNumThreads(0)
    rows = []
    for name, root in zip(("mask_rcnn_swin_t", "upernet_swin_t"), sys.argv[1:], strict=True):
        config = load_config(name, {"train_dataloader.dataset.data_root": f"{root}/"})
        init_default_scope(config.default_scope)
        loaders = {flag: create_loader(config, flag) for flag in (True, False)}
        cpu_seconds = {flag: [] for flag in loaders}
        steps = {f: functools.partial(run_epoch, x, cpu_seconds[f]) for f, x in loaders.items()}
        rates = [IMAGE_COUNT / x.median for x in time_interleaved(steps, ROUNDS).values()]
        rows.append([f"`{name}`"])
        for pair in (rates, [1 / np.median(x) for x in cpu_seconds.values()]):
            rows[-1] += [*(f"{rate:.0f}" for rate in pair), f"{pair[0] / pair[1]:.2f}x"]
    columns = "upstream", "gain"
    print_table(["Images", "per second", *columns, "per CPU second", *columns], rows)


if __name__ == "__main__":
    main()
