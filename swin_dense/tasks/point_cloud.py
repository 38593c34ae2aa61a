"""A class or a value for each point of a cloud."""

from typing import Any

import numpy as np
from mmengine import Config

from ..config.loading import get_dataloaders, get_leaf_dataset
from ..config.overrides import UserOverrides
from ..datasets.index import DatasetIndex, DataSpec
from ..errors import InputError, format_truncated_list
from .base import Task


class PointCloudTask(Task):
    name = "points"
    model_class = "swin_dense.points.models.PointModel"
    dataset_type = "swin_dense.datasets.point_cloud.PointCloudDataset"
    metric_type = "swin_dense.evaluation.point_cloud.PointCloudMetric"

    def has_labels(self, sample: Any) -> bool:
        return sample.is_floating_point() or bool(sample.any())

    def get_training_spec(
        self, config: Config, data: DatasetIndex, user_overrides: UserOverrides
    ) -> DataSpec:
        """A head without classes learns values, whose mean and std it takes from the data."""
        head, clouds = config.model.point_head, data.splits["train"]
        if "num_classes" in head:
            configured = (
                get_leaf_dataset(config.train_dataloader).get("metainfo", {}).get("classes", ())
            )
            is_user_defined = user_overrides.is_overridden(
                "train_dataloader.dataset.metainfo.classes"
            )
            if not (data.has_class_names or is_user_defined) and 0 < 2 * len(data.classes) <= len(
                configured
            ):
                raise InputError(
                    f"{data.root} has labels up to {len(data.classes)}, which can hardly be the "
                    f"config's {len(configured)} classes ({format_truncated_list(configured)}). "
                    "Name yours in classes.txt, from the label 1. The label 0 means unlabeled: if "
                    "it is a class, add 1."
                )
            return DataSpec(data.classes if data.has_class_names else list(configured))
        sums: Any = [cloud.sums for cloud in clouds]  # type: ignore[attr-defined]
        mean, square = np.sum(sums, axis=0) / sum(cloud.height for cloud in clouds)
        head.update(mean=float(mean), std=float(max(square - mean**2, 0) ** 0.5) or 1.0)
        return DataSpec([])

    def get_testing_spec(self, data: DatasetIndex, trained: DataSpec, source: str) -> DataSpec:
        if data.has_class_names and trained.classes not in ([], data.classes):
            raise InputError(
                f"{data.root} has the classes {format_truncated_list(data.classes)}, but {source} "
                f"knows {format_truncated_list(trained.classes)}."
            )
        return trained

    def configure_dataset(
        self, config: Config, data: DatasetIndex, spec: DataSpec, split: str
    ) -> list[str]:
        dimensions = config.model.backbone.get("dimensions", 3)
        clouds: list[Any] = data.samples
        if planar := [cloud.image for cloud in clouds if cloud.dimensions < dimensions]:
            raise InputError(f"{planar[0]} has 2 coordinates. Set model.backbone.dimensions=2.")
        if spec.classes and len(data.classes) > len(spec.classes):
            example = next(cloud for cloud in clouds if data.classes[-1] in cloud.counts)
            raise InputError(
                f"{example.labels} has the label {data.classes[-1]}, but the model has "
                f"{len(spec.classes)} classes. A classes.txt names your own, from the label 1."
            )
        for name, loader in get_dataloaders(config).items():
            dataset = get_leaf_dataset(loader)
            dataset.update(root=str(data.root), dimensions=dimensions)
            dataset.update({"split": split} if name == "test" else {})
            dataset.update({"metainfo": {"classes": spec.classes}} if spec.classes else {})
        return self.configure_model(config, spec)

    def configure_model(self, config: Config, spec: DataSpec) -> list[str]:
        if spec.classes and "num_classes" in config.model.point_head:
            config.model.point_head.num_classes = len(spec.classes)
        return []
