"""Point clouds: arrays or meshes beside their labels, SemanticKITTI, and ShapeNet-Car."""

import re
from pathlib import Path

from ...errors import InputError
from ..data_config import DataConfig
from ..file_index import FileIndex
from ..index import UNASSIGNED, DatasetIndex
from ..point_cloud_io import POINT_CLOUD_SUFFIXES
from ..validation.point_clouds import PointCloudSample
from .base import Claim

LAYOUT_DESCRIPTION = (
    "points/NAME.npy beside labels/, SemanticKITTI's sequences/, or ShapeNet-Car's directories "
    "with a mesh and press.npy"
)
_CAR_MESHES = ("tri_mesh.ply", "quadpress_smpl.vtk")
_SCAN_DIRECTORIES = ("points", "velodyne")


def is_point_cloud(path: Path) -> bool:
    """Return whether `path` is a point cloud, and not labels, pressures or a flow field."""
    is_target = path.name in ("press.npy", "velo.npy", "hexvelo_smpl.vtk")
    is_target |= "labels" in path.parts[-3:-1] or path.parent.name == "voxels"
    return path.suffix.lower() in POINT_CLOUD_SUFFIXES and not is_target


def claim_files(files: FileIndex, _: DataConfig | None) -> Claim | None:
    """Claim the point clouds that have a target file."""
    existing = set(files.other_files)
    clouds = {
        name: min(paths, key=lambda path: path not in existing)
        for name in files.filter_by_suffix(*POINT_CLOUD_SUFFIXES)
        if (paths := _list_target_paths(Path(name)))
        and (is_point_cloud(Path(name)) or existing.intersection(paths))
    }

    def read() -> DatasetIndex:
        dataset = DatasetIndex(files.root, {})
        for name, targets in clouds.items():
            split = _get_benchmark_split(Path(name))
            sample = PointCloudSample(files.get_path(name), files.get_path(targets))
            if targets in existing:
                dataset.splits.setdefault(split, []).append(sample)
            # SemanticKITTI's test scans are published without labels.
            elif split != "test":
                raise InputError(f"{sample.image} has no labels: {sample.labels} does not exist.")
        return dataset

    labels = {name: targets for name, targets in clouds.items() if targets in existing}
    return Claim(labels, read) if clouds else None


def _list_target_paths(cloud: Path) -> list[str]:
    if cloud.name in _CAR_MESHES:
        return [str(cloud.with_name("press.npy"))]
    parts, suffix = cloud.parts, ".label" if cloud.suffix == ".bin" else ".npy"
    indices = [index for index, part in enumerate(parts[:-1]) if part in _SCAN_DIRECTORIES]
    return [str(Path(*parts[:n], "labels", *parts[n + 1 :]).with_suffix(suffix)) for n in indices]


def _get_benchmark_split(cloud: Path) -> str:
    if cloud.parent.name == "velodyne" and (sequence := cloud.parent.parent.name).isdecimal():
        return "val" if int(sequence) == 8 else "test" if int(sequence) > 10 else "train"
    if cloud.name in _CAR_MESHES and (fold := re.search(r"(?:^|/)param(\d)/", str(cloud))):
        return "val" if fold[1] == "0" else "train"
    return UNASSIGNED
