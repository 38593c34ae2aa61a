"""One split of a point cloud dataset as an mmengine dataset."""

from pathlib import Path
from typing import Any

import torch
from mmengine.dataset import BaseDataset
from torch import Tensor

from .index import DatasetIndex
from .point_cloud_io import read_points, read_targets
from .reader import read_dataset


class PointCloudDataset(BaseDataset):
    """Targets are labels if `metainfo` has classes, and otherwise values."""

    def __init__(
        self,
        root: str,
        split: str,
        dimensions: int = 3,
        index: DatasetIndex | None = None,
        **options: Any,
    ) -> None:
        self.split, self.dimensions = split, dimensions
        self.samples = (index or read_dataset(root, "points")).splits[split]
        super().__init__(**options)

    def load_data_list(self) -> list[dict[str, Any]]:
        return [
            {"cloud": Path(sample.image), "targets": Path(sample.labels)} for sample in self.samples
        ]

    def prepare_data(self, idx: int) -> dict[str, Tensor]:
        classes = len(self.metainfo.get("classes", ())) or None
        files = self.get_data_info(idx)
        positions = read_points(files["cloud"], self.dimensions)
        values = read_targets(files["targets"], files["cloud"], len(positions), classes)
        cloud = self.pipeline({"points": positions, "targets": values})
        points, targets = torch.from_numpy(cloud["points"]), torch.from_numpy(cloud["targets"])
        return {"inputs": points.float(), "data_samples": targets}
