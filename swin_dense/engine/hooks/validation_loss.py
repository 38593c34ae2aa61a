"""The loss on a fixed subset of the validation set."""

from typing import TYPE_CHECKING, Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from torch import nn

from ...config.registry import has_base
from ..runner.loops import SeededBatch, seed_cpu_generators
from .best_metric import VALIDATION_LOSS_KEY

if TYPE_CHECKING:
    from ..runner.train_runner import TrainRunner

_MIN_LOSS_IMAGES = 8
_TRAINING_ONLY_LAYERS = (
    nn.modules.batchnorm._BatchNorm,
    nn.modules.dropout._DropoutNd,
    "mmcv.cnn.bricks.drop.DropPath",
    "mmdet.models.layers.dropblock.DropBlock",
    "timm.layers.drop.DropPath",
    "timm.layers.drop.DropBlock2d",
)


class ValidationLossHook(Hook):
    """Adds the loss to the metrics, for other hooks. `dataset` has the training pipeline."""

    priority = "HIGHEST"

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def after_val_epoch(self, runner: "TrainRunner", metrics: dict[str, float]) -> None:
        batch_size = runner.cfg.train_dataloader.batch_size
        metrics[VALIDATION_LOSS_KEY] = _compute_validation_loss(
            runner.unwrapped_model, self.dataset, batch_size
        )


@torch.no_grad()
def _compute_validation_loss(model: Any, dataset: Any, batch_size: int) -> float:
    """Return the mean over a twentieth of `dataset`, with fixed augmentation and no dropout."""
    count = min(len(dataset), max(_MIN_LOSS_IMAGES, len(dataset) // 20))
    indices = [index * len(dataset) // count for index in range(count)]
    # Some detectors compute their loss only in training mode.
    model.train()
    for module in model.modules():
        if has_base(type(module), *_TRAINING_ONLY_LAYERS):
            module.eval()
    model.backbone.eval()
    total = 0.0
    for start in range(0, count, batch_size):
        batch = SeededBatch(tuple(indices[start : start + batch_size]), seed=start)
        data = model.data_preprocessor(pseudo_collate([dataset[i] for i in batch]), training=True)
        seed_cpu_generators(start)
        loss, _ = model.parse_losses(model(**data, mode="loss"))
        total += float(loss) * len(batch.indices)
    model.eval()
    return total / count
