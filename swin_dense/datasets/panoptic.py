"""One split of a panoptic dataset index as an mmdet dataset."""

from typing import Any

from mmdet.datasets import BaseDetDataset

from .detection import convert_instance
from .index import MIN_SERIALIZED_SAMPLES, DatasetIndex, Sample
from .reader import read_dataset


class PanopticDataset(BaseDetDataset):
    """Gives the samples of mmdet's `CocoPanopticDataset`. `metainfo["classes"]` orders the labels.

    Args:
        index: the dataset at `root`, if the caller has already read it.
    """

    def __init__(
        self, root: Any, split: str, index: DatasetIndex | None = None, **options: Any
    ) -> None:
        index = index or read_dataset(root, "panoptic")
        self.samples, self.stuff_classes = index.splits[split], index.stuff_classes
        self.labels = {name: n for n, name in enumerate(options["metainfo"]["classes"])}
        options.setdefault("serialize_data", len(self.samples) > MIN_SERIALIZED_SAMPLES)
        super().__init__(**options)

    def load_data_list(self) -> list[dict[str, Any]]:
        return [
            {"img_id": index, **self._convert_sample(sample)}
            for index, sample in enumerate(self.samples)
        ]

    def _convert_sample(self, sample: Sample) -> dict[str, Any]:
        things = {
            segment.id: convert_instance(self.labels, segment)
            for segment in sample.instances
            if not (segment.crowd or segment.name in self.stuff_classes)
        }
        return {
            "img_path": sample.image,
            "seg_map_path": sample.labels,
            "width": sample.width,
            "height": sample.height,
            "instances": list(things.values()),
            "segments_info": [
                {"id": s.id, "category": self.labels[s.name], "is_thing": s.id in things}
                for s in sample.instances
            ],
        }
