"""`--tile` in a config: crops for training, and whole images at their own scale for evaluation."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config

from ..datasets.image_io import ImageFormat
from ..datasets.index import DatasetIndex
from ..datasets.transforms.crops import remove_geometric_transforms
from ..errors import InputError, format_truncated_list
from ..tiling import remove_resize_transforms
from ..utils.containers import flatten_config, iter_dicts
from .loading import get_leaf_dataset
from .overrides import UserOverrides
from .registry import is_load_transform

CROP_CACHE_DIRNAME = ".decoded"  # in the work dir, while a run lasts


def configure_crop_training(config: Config, crop_size: int, image_format: ImageFormat) -> list[str]:
    """Replace the geometric training transforms with crops. Return the log messages."""
    loader = config.train_dataloader
    if sum("pipeline" in item for item in iter_dicts(loader)) > 1:
        raise InputError(f"--tile cannot crop for {loader.dataset.type}, which mixes whole images.")
    dataset, cache_dir = get_leaf_dataset(loader), str(Path(config.work_dir, CROP_CACHE_DIRNAME))
    dataset.crops = {
        "crop_size": crop_size,
        "cache_dir": cache_dir,
        "image_format": dataclasses.asdict(image_format),
    }
    preprocessor = config.model.get("data_preprocessor", {})
    if preprocessor.get("size"):
        preprocessor["size"] = crop_size, crop_size
    for transform in iter_dicts(preprocessor.get("batch_augments")):
        if transform.get("type") == "BatchFixedSizePad":
            transform["size"] = crop_size, crop_size
    kept = remove_geometric_transforms(dataset.pipeline)
    removed = [s["type"] for s in dataset.pipeline if s not in kept and not is_load_transform(s)]
    return [
        f"Crops of {crop_size} pixels at the images' own scale replace "
        f"{format_truncated_list(removed, 9) or 'them'}."
    ]


def scale_anchors(config: Config, data: DatasetIndex, user_overrides: UserOverrides) -> list[str]:
    """Shrink inherited anchors to the objects in `data`. Return the log messages.

    An object that is far smaller than every anchor matches none, and is never learned.
    """
    object_sizes = [
        math.sqrt(o.box[2] * o.box[3]) for s in data.splits["train"] for o in s.instances
    ]
    messages, settings = [], flatten_config(config.model, "model")
    for key, scales in settings.items() if object_sizes else ():
        parent, _, name = key.rpartition(".")
        if parent.endswith("anchor_generator") and name in ("scales", "octave_base_scale"):
            smallest = np.min(scales) * np.min(settings[f"{parent}.strides"])
            factor = 2.0 ** max(round(math.log2(np.percentile(object_sizes, 20) / smallest)), -2)
            if factor < 1 and not user_overrides.is_overridden(key):
                config.merge_from_dict({key: (np.array(scales) * factor).tolist()})
                messages.append(
                    f"The objects are small, so anchors start at {smallest * factor:g} pixels."
                )
    return messages


def configure_native_resolution(loader: Any) -> None:
    """Remove the resizing from the loader config `loader`, in place."""
    dataset = get_leaf_dataset(loader)
    dataset.pipeline = remove_resize_transforms(dataset.pipeline)
    for transform in dataset.pipeline:
        if "meta_keys" in transform:
            transform.meta_keys = [key for key in transform.meta_keys if key != "scale_factor"]
    # Workers would each hold several large images.
    loader.update(batch_size=1, num_workers=0, persistent_workers=False)
