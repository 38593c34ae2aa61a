"""Images a second through our `tools/train.py` and OpenMMLab's, with real data loading."""

import json
import os
import time
from pathlib import Path

import torch
from filelock import FileLock
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

WORKER_COUNT = 8


@HOOKS.register_module()
class ThroughputHook(Hook):
    """Waits until the other runs are idle, times the second half of this one, and ends it."""

    def __init__(self, lock_file, step_count):
        self.lock, self.step_count = FileLock(lock_file), step_count

    def before_train(self, runner):
        Path(runner.work_dir, "ready").touch()
        self.lock.acquire()

    def after_train_iter(self, runner, **_):
        if runner.iter + 1 == self.step_count // 2:
            self.start = time.perf_counter()
        if runner.iter + 1 == self.step_count:
            seconds = time.perf_counter() - self.start
            images = self.step_count // 2 * runner.cfg.train_dataloader.batch_size
            reserved = torch.cuda.max_memory_reserved() / 2**20
            result = {"images_per_s": images / seconds, "reserved_mb": reserved}
            Path(runner.work_dir, "result.json").write_text(json.dumps(result))
            os.killpg(0, 9)


def create_command(base, tool, data_root, work_dir, batch_size, step_count):
    """Write a config that trains `base` in bfloat16 on endless batches, and return its command."""
    from mmengine import Config

    from swin_dense.config.loading import load_config

    is_stock = tool.parent.parent.name == ".mim"
    config = Config.fromfile(base) if is_stock else load_config(base, {})
    config.model.backbone.init_cfg = None
    config.train_dataloader.dataset.data_root = f"{data_root}/"
    config.train_dataloader.update(
        batch_size=batch_size,
        num_workers=min(WORKER_COUNT, os.cpu_count()),
        persistent_workers=True,
        sampler={"type": "InfiniteSampler"},
    )
    hook = {"lock_file": str(work_dir.parent / "lock"), "step_count": step_count}
    config.update(
        train_cfg={"type": "IterBasedTrainLoop", "max_iters": 10**5, "val_interval": 10**5},
        custom_hooks=[{"type": "ThroughputHook", **hook}],
        custom_imports={"imports": ["swin_dense", "gpu_runs"]},
        **{f"{a}_{b}": None for a in ("val", "test") for b in ("dataloader", "evaluator", "cfg")},
    )
    if is_stock and torch.cuda.is_available():
        # bfloat16 needs no loss scaling, which would only slow this run down.
        config.optim_wrapper.update(
            type="AmpOptimWrapper", dtype="bfloat16", loss_scale={"enabled": False}
        )
    config.dump(work_dir.with_suffix(".py"))
    return [tool, work_dir.with_suffix(".py"), "--work-dir", work_dir]
