"""Applying the options that training and testing share to a config."""

import os
from pathlib import Path

from mmengine import Config

from ..config.options import RunOptions
from ..config.overrides import UserOverrides
from ..config.runtime import configure_workers
from ..engine.runner.distributed import join_process_group
from ..errors import InputError
from ..tasks import Task


def apply_input_options(config: Config, task: Task, options: RunOptions, loader_key: str) -> None:
    """Set the metric, the image size, and the batch size of `config[loader_key]`."""
    task.prepare_evaluation(config)
    if options.image_size:
        task.require_image_task("--image-size").set_image_size(config, *options.image_size)
    if options.batch_size:
        config[loader_key].batch_size = options.batch_size


def apply_run_options(config: Config, options: RunOptions, user_overrides: UserOverrides) -> None:
    """Set the work dir, the workers, the seed and the logger hook, and join the process group."""
    default_dir = f"work_dirs/{Path(config.filename).stem}"
    config.work_dir = os.path.expanduser(options.work_dir or config.get("work_dir") or default_dir)
    configure_workers(config, user_overrides)
    if options.no_cuda_graphs:
        config.cuda_graphs = False
    if options.seed is not None:
        config.randomness = {**config.get("randomness", {}), "seed": options.seed}
    config.launcher = options.launcher or (
        "pytorch" if "LOCAL_RANK" in os.environ and "RANK" in os.environ else "none"
    )
    if config.launcher == "pytorch" and "RANK" not in os.environ:
        raise InputError("--launcher pytorch needs torchrun: torchrun --nproc-per-node N tools/...")
    if config.launcher != "none" and ":" in (options.device or ""):
        raise InputError(
            f"--device {options.device} has a device index, but launcher={config.launcher!r} "
            "assigns one GPU per process. Use --device cuda, and select GPUs with "
            "CUDA_VISIBLE_DEVICES."
        )
    join_process_group(config)
    config.setdefault("default_hooks", {})
    hooks = config.default_hooks
    hooks.logger = {
        **hooks.get("logger", {}),
        "type": "swin_dense.engine.hooks.logger.ProgressHook",
    }
    # --show-dir uses `VisualizationHook`, and the upstream hook would only warn that it is idle.
    if not (hooks.get("visualization") or {}).get("draw"):
        hooks.pop("visualization", None)
