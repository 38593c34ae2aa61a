"""A trained point model's predictions, in Python and as files."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib
import meshio
import numpy as np
import torch
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from mmengine.dataset import Compose

from ..config.options import PathLike
from ..datasets.point_cloud_io import read_points, validate_points
from ..errors import InputError
from ..tasks import ImageTask
from ..utils.devices import resolve_device
from ..utils.files import atomic_write
from ..visualization.drawing import get_label_color
from ..visualization.plots import save_figure
from ..visualization.text import find_font
from .trained_model import TrainedModel

_MAX_PLOTTED_POINTS = 200_000
_COLORMAP = "coolwarm"


@dataclass(frozen=True, eq=False)
class PointCloudPrediction:
    """`values` (N,) are in the data's units, or are labels, where 1 is the first of `classes`."""

    points: np.ndarray = field(repr=False)
    values: np.ndarray
    classes: list[str] = field(repr=False)

    def get_colors(self) -> np.ndarray:
        """Return each point's color as RGB bytes (N, 3)."""
        if self.classes:
            return np.array([get_label_color(n) for n in range(len(self.classes))], np.uint8)[
                self.values - 1
            ]
        return self._create_color_scale().to_rgba(self.values, bytes=True)[:, :3]

    def draw(self) -> Figure:
        """Return a view along each axis, or for a flat scene only the view from above."""
        step = max(1, len(self.points) // _MAX_PLOTTED_POINTS)
        points, colors = self.points[::step], self.get_colors()[::step] / 255
        low, high = np.percentile(points, (1, 99), axis=0)
        is_flat = len(low) == 2 or (high - low)[2] < 0.2 * (high - low)[:2].min()
        views = [(0, 1)] if is_flat else [(0, 1), (2, 1), (2, 0)]
        figure = Figure(figsize=(11, 8) if is_flat else (13, 4), layout="constrained")
        panels = figure.subplots(1, len(views), squeeze=False)[0]
        for axes, view in zip(panels, views, strict=True):
            order = points[:, (3 - sum(view)) % points.shape[1]].argsort()
            size = float(np.clip(6e4 / len(points), 0.6, 20))
            axes.scatter(*points[order][:, view].T, c=colors[order], s=size, linewidths=0)
            axes.set(aspect="equal", xlabel="xyz"[view[0]], ylabel="xyz"[view[1]], facecolor="0.15")
        if not self.classes:
            figure.colorbar(self._create_color_scale(), ax=panels, shrink=0.8)
            return figure
        labels = (np.unique(self.values) - 1).tolist()
        legend = figure.legend(
            [Patch(color=f"#{bytes(get_label_color(n)).hex()}") for n in labels],
            [str(n) for n in labels],
            loc="outside right upper",
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            font = find_font(self.classes[label])
            text.set(text=self.classes[label] if font else f"class {label + 1}", parse_math=False)
            if font:
                text.set_fontproperties(Path(font))
        return figure

    def _create_color_scale(self) -> ScalarMappable:
        low, high = np.percentile(self.values, (1, 99))
        return ScalarMappable(Normalize(low, high), matplotlib.colormaps[_COLORMAP])


class CloudPredictor:
    """A trained point model. Call it with a file or an array (N, D)."""

    def __init__(
        self,
        checkpoint: PathLike | TrainedModel,
        config: PathLike | None = None,
        *,
        device: str | torch.device | None = None,
    ) -> None:
        trained = TrainedModel.from_checkpoint(checkpoint, config)
        if isinstance(trained.task, ImageTask):
            raise InputError("This model takes images: use swin_dense.Predictor.")
        self.model: Any = trained.model.to(resolve_device(device))
        self.classes = trained.output_labels.classes
        self.pipeline = Compose(trained.pipeline)

    def __call__(self, cloud: PathLike | np.ndarray) -> PointCloudPrediction:
        return self._predict_points(self.prepare(cloud))

    def prepare(self, cloud: PathLike | np.ndarray) -> np.ndarray:
        """Return the validated points (N, D) of a file or an array."""
        dimensions = self.model.backbone.dimensions
        if isinstance(cloud, str | os.PathLike):
            return read_points(Path(cloud).expanduser(), dimensions)
        if (points := np.asarray(cloud)).shape[1:] != (dimensions,):
            raise InputError(f"A cloud has the shape (points, {dimensions}), not {points.shape}.")
        return validate_points(points, "The cloud")

    def run(self, clouds: Iterable[np.ndarray]) -> Iterator[PointCloudPrediction | Exception]:
        """Yield each cloud's prediction, or the exception that the model raised for it."""
        for points in clouds:
            try:
                yield self._predict_points(points)
            except Exception as error:
                yield error

    @torch.no_grad()
    def _predict_points(self, points: np.ndarray) -> PointCloudPrediction:
        inputs = torch.from_numpy(self.pipeline({"points": points})["points"]).float()
        (values,) = self.model.test_step({"inputs": [inputs]})
        return PointCloudPrediction(points, values.numpy(force=True), self.classes)


class PointCloudWriter:
    """A colored PLY with each point's `label` or `value`, and a plot of it."""

    def __init__(self, output_directory: Path, names: dict[Path, str]) -> None:
        self.files = {
            path: [output_directory / f"{name}.{suffix}" for suffix in ("ply", "png")]
            for path, name in names.items()
        }

    def get_output_paths(self) -> list[Path]:
        return [path for pair in self.files.values() for path in pair]

    def open(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def write(self, path: Path, prediction: PointCloudPrediction) -> None:
        cloud_path, plot_path = self.files[path]
        cloud_path.parent.mkdir(parents=True, exist_ok=True)
        columns = dict(zip(("red", "green", "blue"), prediction.get_colors().T, strict=True))
        if prediction.classes:
            columns["label"] = prediction.values.astype(np.int32)
        else:
            columns["value"] = prediction.values
        points = np.pad(prediction.points, ((0, 0), (0, 3 - prediction.points.shape[1])))
        with atomic_write(cloud_path) as temp_path:
            meshio.ply.write(temp_path, meshio.Mesh(points, [], point_data=columns))
        save_figure(prediction.draw(), plot_path)
