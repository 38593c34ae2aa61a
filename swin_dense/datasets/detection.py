"""One split of a dataset index as an mmdet dataset."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

from mmdet.datasets import BaseDetDataset

from ..utils.containers import iter_dicts
from .index import MIN_SERIALIZED_SAMPLES, DatasetIndex, Instance
from .reader import read_dataset
from .transforms.acceleration import accelerate_pipeline
from .transforms.crops import LoadObjectCrop, build_crop_list, remove_geometric_transforms


class DetectionDataset(BaseDetDataset):
    """One split of what the reader finds. `metainfo["classes"]` orders the labels.

    Args:
        crops: to train on crops, their `crop_size`, `cache_dir` and `image_format`.
        index: the dataset at `root`, if the caller has already read it.
    """

    def __init__(
        self,
        root: Any,
        split: str,
        pipeline: Sequence[Any] = (),
        crops: Any = None,
        index: DatasetIndex | None = None,
        **options: Any,
    ) -> None:
        self.split = split
        self.samples, self.crops = (index or read_dataset(root, "detection")).splits[split], crops
        classes = options["metainfo"]["classes"]
        self.convert = functools.partial(
            convert_instance, {name: n for n, name in enumerate(classes)}
        )
        pipeline = copy.deepcopy(list(pipeline))
        if crops:
            loads = [step for step in iter_dicts(pipeline) if step.get("type") == "LoadAnnotations"]
            with_masks = any(step.get("with_mask") for step in loads)
            load = LoadObjectCrop(self.convert, with_masks, self.samples, crops)
            pipeline = [load, *loads, *remove_geometric_transforms(pipeline)]
        options.setdefault("serialize_data", len(self.samples) > MIN_SERIALIZED_SAMPLES)
        super().__init__(pipeline=pipeline, **options)
        # In every split, because only the lazy masks record `mask_is_box`.
        accelerate_pipeline(self)

    def load_data_list(self) -> list[dict[str, Any]]:
        if self.crops:
            return build_crop_list(self.samples, self.crops["crop_size"])
        return [
            {
                "img_id": index,
                "img_path": sample.image,
                "width": sample.width,
                "height": sample.height,
                "instances": list(map(self.convert, sample.instances)),
            }
            for index, sample in enumerate(self.samples)
        ]

    def get_cat_ids(self, idx: int) -> list[int]:
        sample = self.samples[self.get_data_info(idx)["img_id"]]
        return [self.convert(instance)["bbox_label"] for instance in sample.instances]


def convert_instance(labels: dict[str, int], instance: Instance) -> dict[str, Any]:
    """Return `instance` in mmdet's format. `labels` has the label of each class name."""
    x, y, width, height = instance.box
    return {
        "bbox": [x, y, x + width, y + height],
        "bbox_label": labels[instance.name],
        "ignore_flag": int(instance.crowd or instance.ignored),
        "mask": instance.mask,
        "mask_is_box": instance.mask_is_box,
    }
