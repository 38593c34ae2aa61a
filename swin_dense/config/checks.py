"""Checks that reject an invalid config before the first training step."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mmengine import Config
from torch import nn

from ..datasets.index import DatasetIndex
from ..datasets.validation.resize_check import DEFAULT_RESIZE_SCALES, check_downscale_loss
from ..errors import InputError
from ..utils.containers import iter_dicts
from .image_size import get_resize_scale
from .overrides import UserOverrides

# A dataset's own statistics may replace those of the pretraining.
_IMAGENET_STD = range(40, 80)


class Normalization(NamedTuple):
    """The mean and std of RGB values from 0 to 255."""

    mean: list[float]
    std: list[float]


IMAGENET_NORMALIZATION = Normalization([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])


def check_normalization(config: Config, expected: Normalization) -> None:
    """Raise `InputError` if the model's input is far from the `expected` one of its weights."""
    if any(
        transform.get("type") == "Normalize"
        for transform in iter_dicts(config.get("train_dataloader"))
    ):
        return
    preprocessor = config.model.get("data_preprocessor") or config.get("data_preprocessor") or {}
    is_color = config.model.backbone.get("in_channels", 3) == 3
    problems = []
    if is_color and not (preprocessor.get("bgr_to_rgb") or preprocessor.get("rgb_to_bgr")):
        problems.append("BGR")
    stds = [
        std * (IMAGENET_NORMALIZATION.std[0] / expected.std[0])
        for std in preprocessor.get("std") or [1]
    ]
    if any(int(std) not in _IMAGENET_STD for std in stds):
        scaling = "unscaled" if max(stds) < 5 else "wrongly scaled"
        problems.append(f"{scaling} (std={preprocessor.get('std')})")
    if problems:
        raise InputError(
            f"{config.filename} feeds {' and '.join(problems)} images to weights made for "
            "normalized RGB, which wastes the pretraining. In model.data_preprocessor, set "
            f"mean={expected.mean}, std={expected.std} and bgr_to_rgb=True."
        )


def find_pooled_batch_norm(model: nn.Module, world_size: int) -> str | None:
    """Return the name of a module whose batch norm follows 1x1 pooling, or None."""
    for name, module in model.named_modules():
        pool = module[0] if isinstance(module, nn.Sequential) and len(module) else None
        if isinstance(pool, nn.AdaptiveAvgPool2d) and pool.output_size in (1, (1, 1)):
            for norm in module.modules():
                is_synchronized = isinstance(norm, nn.SyncBatchNorm) and world_size > 1
                if isinstance(norm, nn.modules.batchnorm._BatchNorm) and not is_synchronized:
                    return name
    return None


def check_batch_norm(model: nn.Module, batch_size: int, world_size: int) -> None:
    """Raise `InputError` if a batch norm would get one value per channel."""
    if batch_size == 1 and (name := find_pooled_batch_norm(model, world_size)):
        raise InputError(
            f"A batch of 1 cannot train {name}, whose batch norm would see one value. Use "
            "--batch-size 2. To fit it in memory, add --amp, a smaller --image-size, or "
            "--cfg-options model.backbone.with_cp=True."
        )


def check_mask_transforms(config: Config) -> None:
    """Raise `InputError` if the training pipeline would move boxes but not their masks."""
    transforms = list(iter_dicts(config.train_dataloader))
    for transform in (
        transforms if any(transform.get("with_mask") for transform in transforms) else ()
    ):
        if (
            transform.get("type") in ("Mosaic", "MixUp", "RandomAffine")
            and config.default_scope == "mmdet"
        ):
            raise InputError(
                f"{config.filename}: mmdet's {transform['type']} moves boxes, not their masks. "
                "Use CachedMosaic or CachedMixUp, or train without masks."
            )


def iter_class_heads(model: Any) -> Iterator[Any]:
    """Yield the sub-configs of `model` that have one output for each class of the dataset."""
    # HTC's and SCNet's semantic branch has classes of its own.
    semantic_heads = [sub_config.get("semantic_head") for sub_config in iter_dicts(model)]
    for head in iter_dicts(model):
        if head.keys() & {"num_classes", "num_things_classes"} and head not in semantic_heads:
            yield head


def iter_class_weights(head: Any) -> Iterator[tuple[Any, int]]:
    """Yield each loss config of `head` that lists `class_weight`, and the required length."""
    count = head.get("num_classes") or head.get("num_things_classes", 0) + head.get(
        "num_stuff_classes", 0
    )
    for key in ("loss_decode", "loss_cls"):
        for loss in iter_dicts(head.get(key)):
            if isinstance(loss.get("class_weight"), list | tuple):
                has_background = key == "loss_cls" and not loss.get("use_sigmoid")
                is_binary = key == "loss_decode" and head.get("out_channels") == 1
                yield loss, 1 if is_binary else count + has_background


def check_class_weights(config: Config) -> None:
    """Raise `InputError` if a `class_weight` does not have one entry for each output."""
    for head in iter_class_heads(config.model):
        for loss, length in iter_class_weights(head):
            if len(loss["class_weight"]) != length:
                is_per_class = length in (1, head.get("num_classes"))
                raise InputError(
                    f"{config.filename}: class_weight of {head.get('type')} has "
                    f"{len(loss['class_weight'])} entries, expected {length}: one for each output "
                    + ("channel." if is_per_class else "class, and a last one for 'no object'.")
                )


def check_class_counts(config: Config, classes: Sequence[str] | None) -> None:
    """Raise `InputError` if a head's `num_classes` is not the number of `classes`."""
    heads = [config.model.get(key) for key in ("roi_head", "bbox_head", "decode_head")]
    for head in iter_class_heads(heads):
        if classes and head.get("num_classes", len(classes)) != len(classes):
            raise InputError(
                f"{config.filename}: {head.get('type')} has num_classes={head['num_classes']}, but "
                f"the dataset has {len(classes)} classes. Make them agree, or pass it with --data."
            )


def check_resizing(config: Config, data: DatasetIndex, user_overrides: UserOverrides) -> list[str]:
    """Raise `InputError` if an inherited resize loses labels. Return a warning for the user's."""
    size = get_resize_scale(config.get("test_dataloader") or config.get("val_dataloader"))
    if not (
        size
        and data.task in DEFAULT_RESIZE_SCALES
        and (problem := check_downscale_loss(data, size))
    ):
        return []
    if user_overrides.is_overridden(
        "train_dataloader.dataset.pipeline", "test_dataloader.dataset.pipeline"
    ):
        return [f"Warning: {problem}"]
    raise InputError(problem)
