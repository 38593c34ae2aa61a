"""One split of a dataset index as an mmseg dataset."""

import copy
from collections.abc import Sequence
from typing import Any

from mmseg.datasets import BaseSegDataset

from ..utils.containers import iter_dicts
from .index import MIN_SERIALIZED_SAMPLES, DatasetIndex, LabelEncoding
from .reader import read_dataset
from .transforms.crops import LoadLabelCrop, build_crop_list, remove_geometric_transforms
from .transforms.loading import LabelReader, LoadLabels


class SegmentationDataset(BaseSegDataset):
    """One split of what `read_dataset` finds. `metainfo["classes"]` orders the labels.

    Args:
        label_of_value: the label of each mask value, or of each packed color.
        crops: to train on crops, their `crop_size`, `cache_dir` and `image_format`.
        index: the dataset at `root`, if the caller has already read it.
    """

    def __init__(
        self,
        root: Any,
        split: str,
        label_of_value: Sequence[Sequence[int]],
        by_color: bool = False,
        pipeline: Sequence[Any] = (),
        crops: Any = None,
        index: DatasetIndex | None = None,
        **options: Any,
    ) -> None:
        self.split = split
        self.samples, self.crops = (
            (index or read_dataset(root, "segmentation")).splits[split],
            crops,
        )
        classes = list(options["metainfo"]["classes"])
        names = {value: classes[label] for value, label in label_of_value}
        reader = LabelReader(classes, LabelEncoding(names, by_color))
        # Swapped here and not in the config, where mmseg's inference looks for the upstream name.
        pipeline = copy.deepcopy(list(pipeline))
        if crops:
            pipeline = [
                LoadLabelCrop(reader, self.samples, crops),
                *remove_geometric_transforms(pipeline),
            ]
        for step in iter_dicts(pipeline):
            if step.get("type") == "LoadAnnotations":
                step.clear()
                step.update(type=lambda: LoadLabels(self.samples, reader))
        options.setdefault("serialize_data", len(self.samples) > MIN_SERIALIZED_SAMPLES)
        super().__init__(pipeline=pipeline, **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        if self.crops:
            return build_crop_list(self.samples, self.crops["crop_size"])
        return [
            {
                "sample": index,
                "img_path": sample.image,
                "seg_map_path": sample.labels,
                "seg_fields": [],
            }
            for index, sample in enumerate(self.samples)
        ]
