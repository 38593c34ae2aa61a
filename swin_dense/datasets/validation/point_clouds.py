"""Validates point clouds and their targets, for every format."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, format_truncated_list
from ..declarations import read_class_list
from ..image_io import compute_fingerprint
from ..index import DatasetIndex, Sample
from ..point_cloud_io import (
    SCAN_LABEL_BYTES,
    SCAN_POINT_BYTES,
    make_count_mismatch_error,
    read_points,
    read_targets,
)
from .scan import scan_files

_MAX_LABELS = 4096


@dataclass(slots=True)
class PointCloudSample(Sample):
    """`height` counts its points, and `width` is 1."""

    dimensions: int = 0
    sums: tuple[float, float] = (0, 0)  # of its targets, and of their squares


def check_point_clouds(dataset: DatasetIndex) -> None:
    """Validate the clouds. Without classes.txt, the labels that occur are the classes, if any."""
    clouds: list[Any] = dataset.samples
    shapes = scan_files(dataset.root, [cloud.image for cloud in clouds], _inspect_cloud, "clouds")
    cloud_paths = {cloud.labels: cloud.image for cloud in clouds}
    targets = scan_files(
        dataset.root,
        list(cloud_paths),
        lambda path: _inspect_targets(
            Path(path), Path(cloud_paths[path]), shapes[cloud_paths[path]][0]
        ),
        "targets",
    )
    histograms = [targets[cloud.labels][2] for cloud in clouds]
    values = {value for histogram in histograms for value, _ in histogram or ()}
    # The class list is in the nearest directory above all the clouds.
    common = Path(os.path.commonpath([cloud.image for cloud in clouds]))
    directories = [path for path in (common, *common.parents) if path.is_relative_to(dataset.root)]
    paths = [directory / "classes.txt" for directory in directories]
    list_file = next(filter(Path.is_file, paths), paths[-1])
    dataset.has_class_names = list_file.is_file()
    if dataset.has_class_names:
        dataset.declarations.add(str(list_file))
        dataset.classes = read_class_list(list_file)
    elif None not in histograms:
        dataset.classes = [str(label) for label in range(1, max(values) + 1)]
    for cloud, histogram in zip(clouds, histograms, strict=True):
        cloud.width, (cloud.height, cloud.dimensions, cloud.fingerprint) = 1, shapes[cloud.image]
        count, cloud.sums, _ = targets[cloud.labels]
        if count != cloud.height:
            raise make_count_mismatch_error(cloud.labels, count, cloud.image, cloud.height)
        labeled = [(v, n) for v, n in histogram or () if v and dataset.classes]
        if unknown := [value for value, _ in labeled if value > len(dataset.classes)]:
            raise InputError(
                f"{cloud.labels} has the labels {format_truncated_list(unknown)}, but {list_file} "
                f"names only 1 to {len(dataset.classes)}; 0 is unlabeled. Add the classes."
            )
        cloud.counts = {dataset.classes[value - 1]: count for value, count in labeled}
    if dataset.has_class_names and values and max(values) < len(dataset.classes):
        raise InputError(
            f"{list_file} lists {len(dataset.classes)} classes, but no point has the last label, "
            "so the labels may count from 0. Its first line names the label 1, and 0 is "
            "unlabeled. Renumber the labels, or remove the unused line."
        )
    if dataset.classes:
        points = sum(cloud.height for cloud in clouds)
        unlabeled = sum(count for histogram in histograms for v, count in histogram or () if not v)
        if unlabeled:
            fraction = f"{unlabeled / points:.1%} of the points"
            dataset.warnings.append(f"{fraction} have the label 0, which means unlabeled.")
    dataset.content, dataset.unit = "point clouds", "points"


def _inspect_cloud(path: str) -> list[int]:
    """Return the point count, the dimension count and the fingerprint."""
    size = os.path.getsize(path)
    if path.endswith(".bin") and size and not size % SCAN_POINT_BYTES:
        # SemanticKITTI is 80 GB, so its values are checked only as they are loaded.
        return [size // SCAN_POINT_BYTES, 3, compute_fingerprint(np.fromfile(path, np.uint8, 4096))]
    points = read_points(Path(path))
    return [*points.shape, compute_fingerprint(points)]


def _inspect_targets(path: Path, cloud: Path, points: int) -> list[Any]:
    """Return the target count, their sums, and their histogram if they can be labels."""
    if path.suffix == ".label":
        return [path.stat().st_size // SCAN_LABEL_BYTES, (0, 0), None]
    targets = read_targets(path, cloud, points, None).astype(np.float64)
    values, counts = np.unique(targets, return_counts=True)
    are_labels = np.isin(values, np.arange(_MAX_LABELS)).all()
    histogram = np.column_stack([values, counts]).astype(int).tolist() if are_labels else None
    return [points, (targets.sum(), np.square(targets).sum()), histogram]
