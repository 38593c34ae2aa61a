"""The interface of a task, and what the two image tasks share."""

import copy
import dataclasses
import functools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmengine import Config
from mmengine.structures import BaseDataElement
from PIL import Image

from ..config.checks import iter_class_heads, iter_class_weights
from ..config.loading import get_dataloaders, get_leaf_dataset
from ..config.overrides import UserOverrides
from ..datasets.file_index import prepare_show_dir
from ..datasets.image_io import ImageFormat
from ..datasets.index import DatasetIndex, DataSpec, Sample
from ..datasets.labels import normalize_class_name
from ..errors import InputError, format_truncated_list
from ..results.prediction import Prediction
from ..results.writers import ImageWriter
from ..tiling import TileGrid
from ..utils.containers import flatten_config, iter_dicts
from ..visualization import drawing

_LOAD_IMAGE = "swin_dense.datasets.transforms.loading.LoadImage"
# These round to bytes or assume three colors.
_COLOR_TRANSFORMS = {"PhotoMetricDistortion", "YOLOXHSVRandomAug", "CLAHE", "AdjustGamma"}
_IMAGES_PER_SPLIT = 8


class Task(ABC):
    """Methods that take a config edit it in place, and return log messages."""

    name: ClassVar[str]
    model_class: ClassVar[str]  # the dotted name of its models' base class
    dataset_type: ClassVar[str]  # the mmengine dataset over a `DatasetIndex`
    metric_type: ClassVar[str]

    def require_image_task(self, feature: str) -> "ImageTask":
        """Return this task, or raise `InputError` because `feature` needs images."""
        if not isinstance(self, ImageTask):
            raise InputError(f"{feature} is for images, and this model takes point clouds.")
        return self

    def get_data_root(self, loader: Any) -> Any:
        """Return the root that the loader config gives the dataset reader, or None."""
        dataset = get_leaf_dataset(loader)
        return dataset.get("root") if dataset.get("type") == self.dataset_type else None

    def bind_index(self, sub_config: Any, index: DatasetIndex | None) -> Any:
        """Return a copy of a dataset, loader or evaluator config that uses `index` for its root.

        Without it, each dataset and metric reads its root again, as under OpenMMLab's own tools.
        """
        sub_config = copy.deepcopy(sub_config)
        for item in iter_dicts(sub_config) if index else ():
            if item.get("type") in (self.dataset_type, self.metric_type) and item.get("root"):
                build = functools.partial(pkgutil.resolve_name(item["type"]), index=index)
                # mmengine deep-copies configs, which copies a partial but not a function.
                item["type"] = lambda build=build, **arguments: build(**arguments)
        return sub_config

    @abstractmethod
    def configure_dataset(
        self, config: Config, data: DatasetIndex, spec: DataSpec, split: str
    ) -> list[str]:
        """Point the loaders and metrics at `data`, and the test loader at its `split`."""

    @abstractmethod
    def configure_model(self, config: Config, spec: DataSpec) -> list[str]:
        """Set the class count of the heads and the input format."""

    @abstractmethod
    def has_labels(self, sample: Any) -> bool:
        """Return whether a training sample has any label."""

    def get_training_spec(
        self, config: Config, data: DatasetIndex, user_overrides: UserOverrides
    ) -> DataSpec:
        """Return the model's spec. A user's class list orders or names the classes."""
        configured = list(
            get_leaf_dataset(config.train_dataloader).get("metainfo", {}).get("classes", ())
        )
        is_user_defined = any(
            key.endswith(".classes") and user_overrides.is_overridden(key)
            for key in flatten_config(config.train_dataloader, "train_dataloader")
        )
        if not (configured and is_user_defined):
            return data.spec
        if (
            not data.has_class_names
            and not set(data.classes) <= set(configured)
            and max(data.value_to_class) < len(configured)
        ):
            data.value_to_class, data.classes = dict(enumerate(configured)), configured
        return (
            data.spec._replace(classes=configured)
            if set(data.classes) <= set(configured)
            else data.spec
        )

    def remove_unlabeled_branches(self, config: Config, user_overrides: UserOverrides) -> list[str]:
        """Remove the branches of the model for which the dataset reader provides no labels."""
        return []

    def adjust_detection_limits(
        self, config: Config, data: DatasetIndex, user_overrides: UserOverrides, tile: int | None
    ) -> list[str]:
        """Raise inherited detection limits to the object count of an image or a tile."""
        return []

    def get_testing_spec(self, data: DatasetIndex, trained: DataSpec, source: str) -> DataSpec:
        """Return the spec `trained` of the checkpoint `source`, in the dataset's spelling."""
        names = trained.classes or data.classes
        if not data.has_class_names and not all(name.isdigit() for name in names):
            names = [str(label) for label in range(len(names))]
        spelling = {normalize_class_name(name): name for name in data.classes}
        classes = [spelling.get(normalize_class_name(name), name) for name in names]
        if unknown := [name for name in data.classes if name not in classes]:
            raise InputError(
                f"{data.root} has the classes {format_truncated_list(unknown)}, which {source} was "
                f"not trained on (it knows {format_truncated_list(names)}). Test on the data that "
                "it was trained for."
            )
        has_tiffs = trained.image_format.has_band_tiffs or data.image_format.has_band_tiffs
        image_format = dataclasses.replace(trained.image_format, has_band_tiffs=has_tiffs)
        return DataSpec(
            classes, image_format, trained.masks and data.has_masks, trained.stuff_count
        )

    def prepare_evaluation(self, config: Config) -> None:  # noqa: B027
        """Select the metrics for validation and testing."""

    def configure_tta(self, config: Config, is_resized: bool) -> None:
        """Apply `--tta`. `is_resized` means that the images or their size are not the recipe's."""
        raise InputError("--tta is for segmentation configs that have a tta_pipeline.")

    def analyze_errors(self, metric: Any, image_format: ImageFormat, directory: Path) -> list[str]:
        """Write the error analysis of `metric` to `directory`."""
        return []

    def check_class_names(self, classes: Sequence[str]) -> None:  # noqa: B027
        """Raise `InputError` if a model with these `classes` cannot predict."""


class ImageTask(Task):
    upstream_metric: ClassVar[str]  # `metric_type` extends it with per-class results
    writer_class: ClassVar[type[ImageWriter]]
    benchmark_size: ClassVar[tuple[int, int]]
    min_train_batch_size: ClassVar[int] = 1

    def configure_dataset(
        self, config: Config, data: DatasetIndex, spec: DataSpec, split: str
    ) -> list[str]:
        palette = [drawing.get_label_color(label) for label in range(len(spec.classes))]
        splits = {"train": "train", "val": "val", "test": split}
        for name, loader in get_dataloaders(config).items():
            if any("datasets" in item for item in iter_dicts(loader["dataset"])):
                raise InputError(
                    f"--data cannot replace the several datasets of {name}_dataloader."
                )
            leaf = get_leaf_dataset(loader)
            pipeline = leaf["pipeline"]
            leaf.clear()
            leaf.update(
                type=self.dataset_type,
                root=data.source,
                split=splits[name],
                metainfo={"classes": tuple(spec.classes), "palette": palette},
                test_mode=name != "train",
                pipeline=pipeline,
                **self.get_dataset_options(data, spec),
            )
        messages = self.configure_model(config, spec)
        for name in get_dataloaders(config).keys() - {"train"}:
            messages += self._configure_metric(config, name, data, splits[name])
        return messages

    def configure_model(self, config: Config, spec: DataSpec) -> list[str]:
        _set_class_count(config.model, len(spec.classes))
        return (
            []
            if spec.image_format.is_default
            else self._configure_image_format(config, spec.image_format)
        )

    def prepare_evaluation(self, config: Config) -> None:
        for metric in iter_dicts([config.get("val_evaluator"), config.get("test_evaluator")]):
            if metric.get("type") == self.upstream_metric:
                metric["type"] = self.metric_type

    def check_class_names(self, classes: Sequence[str]) -> None:
        if not classes:
            raise InputError("Neither the checkpoint nor the config's dataset names the classes.")

    def get_dataset_options(self, data: DatasetIndex, spec: DataSpec) -> dict[str, Any]:
        """Return further arguments for `dataset_type`."""
        return {}

    def get_normalization_length(self, bands: int) -> int:
        """Return the length of the preprocessor's mean and std, if `bands` is not 3."""
        return bands

    def draw_dataset(self, data: DatasetIndex, directory: Path) -> None:
        """Draw a few labeled images of each split into `directory`."""
        for split, samples in data.splits.items():
            prepare_show_dir(directory / split, [data.root])
            step = max(1, len(samples) // _IMAGES_PER_SPLIT)
            for index, sample in list(enumerate(samples))[::step][:_IMAGES_PER_SPLIT]:
                image = self.draw_labels(data.image_format.read_rgb(sample.image), data, sample)
                drawing.save_image(
                    image, directory / split / drawing.make_image_filename(index, sample.image)
                )

    def get_ground_truth(
        self, image: np.ndarray, classes: Sequence[str], sample: Any, metrics: Sequence[Any]
    ) -> Prediction:
        """Return the labels that `metrics` score the data sample `sample` against."""
        return self.to_prediction(image, classes, sample, "gt")

    def get_metric_options(
        self, config: Config, options: Any, data: DatasetIndex, split: str
    ) -> dict[str, Any]:
        """Return the arguments of `metric_type` that depend on `data`."""
        return {}

    @abstractmethod
    def set_image_size(self, config: Config, height: int, width: int) -> None:
        """Apply `--image-size`."""

    @abstractmethod
    def make_tiled_step(
        self, model: Any, tiling: TileGrid
    ) -> Callable[[dict[str, Any]], list[Any]]:
        """Return the replacement for `model.test_step` under `--tile`."""

    @abstractmethod
    def to_prediction(
        self, image: np.ndarray, classes: Sequence[str], sample: Any, prefix: str = "pred"
    ) -> Prediction:
        """Convert the predictions in a data sample, or its labels if `prefix` is "gt"."""

    @abstractmethod
    def draw_labels(self, image: np.ndarray, data: DatasetIndex, sample: Sample) -> Image.Image:
        """Draw the labels of `sample` on the RGB `image`."""

    @abstractmethod
    def generate_sample(
        self,
        model: Any,
        random: np.random.Generator,
        size: tuple[int, int],
        classes: int,
        count: int,
    ) -> BaseDataElement:
        """Return random labels for benchmarking `model`, with `count` objects for detection."""

    def _configure_metric(
        self, config: Config, name: str, data: DatasetIndex, split: str
    ) -> list[str]:
        """Keep an upstream metric's arguments, except those that describe the old data."""
        metrics = [
            metric for metric in iter_dicts(config.get(f"{name}_evaluator")) if "type" in metric
        ]
        type_names = self.upstream_metric, self.metric_type
        options = next((dict(metric) for metric in metrics if metric["type"] in type_names), {})
        for key in ("ann_file", "backend_args", "ignore_index"):
            options.pop(key, None)
        options |= self.get_metric_options(config, options, data, split)
        config[f"{name}_evaluator"] = options | {"type": self.metric_type}
        replaced = [metric["type"] for metric in metrics if metric["type"] not in type_names]
        return (
            [f"{self.upstream_metric} replaces {format_truncated_list(replaced)} for {name}."]
            if replaced
            else []
        )

    def _configure_image_format(self, config: Config, image_format: ImageFormat) -> list[str]:
        messages = [
            f"{dtype} values from {low:g} to {high:g} are mapped to 0 to 255, without rounding."
            for dtype, (low, high) in image_format.ranges.items()
        ]
        sub_configs = iter_dicts(list(get_dataloaders(config).values()))
        pipelines = [item["pipeline"] for item in sub_configs if "pipeline" in item]
        is_color = image_format.bands == 3 and not image_format.ranges
        for pipeline in [*pipelines, config.get("tta_pipeline", [])]:
            for step in list(pipeline):
                if step["type"] == "LoadImageFromFile":
                    step.clear()
                    step.update(type=_LOAD_IMAGE, **dataclasses.asdict(image_format))
                elif step["type"] in _COLOR_TRANSFORMS and not is_color:
                    pipeline.remove(step)
                    messages.append(f"{step['type']} is removed: it is made for 8-bit color.")
        if image_format.bands != 3:
            config.model.backbone.in_channels = image_format.bands
            preprocessor = config.model.data_preprocessor
            for key in ("mean", "std"):
                if len(values := preprocessor[key]) == 3:
                    preprocessor[key] = [sum(values) / 3] * self.get_normalization_length(
                        image_format.bands
                    )
            preprocessor["bgr_to_rgb"] = False
        return messages


def _set_class_count(model: Any, count: int) -> None:
    for head in iter_class_heads(model):
        matching = [
            loss for loss, length in iter_class_weights(head) if len(loss["class_weight"]) == length
        ]
        sizes = {"num_classes": count, "num_things_classes": count, "num_stuff_classes": 0}
        head.update({key: value for key, value in sizes.items() if key in head})
        for loss, length in iter_class_weights(head):
            weights = loss["class_weight"]
            if loss in matching and len(weights) != length:
                # Query-based heads keep their last weight, which is for "no object".
                loss["class_weight"] = [1.0] * count + [weights[-1]] if length > count else None
