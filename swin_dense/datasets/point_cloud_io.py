"""Reading clouds, and the values or labels of their points."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..errors import InputError, format_truncated_list

POINT_CLOUD_SUFFIXES = (".ply", ".vtk", ".npy", ".bin")
MAX_POINTS = 5_000_000
SCAN_POINT_BYTES, SCAN_LABEL_BYTES = 16, 4
# SemanticKITTI's own numbers for each of its 19 classes, after those that count as unlabeled.
_KITTI_CLASS_IDS = (
    *((0, 1, 52, 99), (10, 252), (11,), (15,), (18, 258), (13, 16, 20, 256, 257, 259), (30, 254)),
    *((31, 253), (32, 255), (40, 60), (44,), (48,), (49,), (50,), (51,), (70,), (71,), (72,)),
    *((80,), (81,)),
)
# ShapeNet-Car's simulation has 96 points that are not on the surface.
_CAR_POINTS, _OFF_SURFACE = 3682, slice(16, 112)
_MAX_BYTES = 200 * MAX_POINTS


def read_points(path: Path, dimensions: int | None = None) -> np.ndarray:
    """Return float64 (N, dimensions), by default 3 or 2, without columns such as intensity."""
    with _translate_read_errors(path):
        if path.suffix.lower() == ".bin":
            points: np.ndarray = np.fromfile(path, np.dtype(("<f4", 4)), count=-1)
            if path.stat().st_size % SCAN_POINT_BYTES:
                raise ValueError("its size is not that of four float32 for each point")
        elif path.suffix.lower() == ".npy":
            points = np.load(path)
        else:
            points = _read_mesh_points(path)
        if points.ndim != 2 or not (dimensions or 2) <= points.shape[1] <= 16:
            raise ValueError(f"it has the shape {points.shape}, not (points, {dimensions or 3})")
    return validate_points(points[:, : dimensions or 3], str(path))


def validate_points(points: np.ndarray, name: str) -> np.ndarray:
    """Return the (N, D) `points` of the cloud `name` as float64, or raise InputError."""
    if not len(points):
        raise InputError(f"{name} contains no points. Replace or remove it.")
    if len(points) > MAX_POINTS:
        raise _make_size_error(name)
    if points.dtype.kind not in "fiu":
        raise InputError(f"{name} contains {points.dtype} values, not coordinates.")
    if len(invalid_rows := np.flatnonzero(~np.isfinite(points).all(axis=1))):
        raise InputError(
            f"{name} has NaN or infinite coordinates, in the rows "
            f"{format_truncated_list(invalid_rows.tolist())}. Remove those points."
        )
    return points.astype(np.float64)


def read_targets(path: Path, cloud: Path, count: int, classes: int | None) -> np.ndarray:
    """Return (count,) labels from 0 to `classes`, or without `classes`, values."""
    with _translate_read_errors(path):
        targets = _read_kitti_labels(path) if path.suffix == ".label" else np.load(path)
        targets = targets.astype(np.float64)
    targets = targets[:, 0] if targets.shape[1:] == (1,) else targets
    if path.name == "press.npy" and targets.shape == (_CAR_POINTS,) != (count,):
        on_surface = np.delete(targets, _OFF_SURFACE)
        targets = on_surface if len(on_surface) == count else targets
    if targets.shape != (count,):
        raise make_count_mismatch_error(path, "x".join(map(str, targets.shape)), cloud, count)
    if not np.isfinite(targets).all():
        raise InputError(f"{path} has NaN or infinite values. Correct or remove it.")
    if classes is None:
        return targets.astype(np.float32)
    if len(unknown := np.setdiff1d(targets, np.arange(classes + 1))):
        raise InputError(
            f"{path} has the labels {format_truncated_list([f'{n:g}' for n in unknown])}. With "
            f"{classes} classes they go from 1 to {classes}, and 0 is unlabeled. A classes.txt "
            "names your own."
        )
    return targets.astype(np.int64)


def make_count_mismatch_error(
    path: object, actual: object, cloud: object, count: int
) -> InputError:
    return InputError(
        f"{path} has {actual} entries, but {cloud} has {count} points. Make them agree."
    )


def _read_mesh_points(path: Path) -> np.ndarray:
    import meshio

    if path.suffix.lower() == ".vtk":
        mesh = meshio.vtk.read(path)
        used = [block.data.ravel() for block in mesh.cells]
        return mesh.points[np.unique(np.concatenate(used))] if used else mesh.points
    content = path.read_bytes()
    # meshio would wait for this line for ever.
    if b"end_header" not in content:
        raise ValueError("its header does not end")
    return meshio.ply.read(io.BytesIO(content)).points


def _read_kitti_labels(path: Path) -> np.ndarray:
    lookup_table = np.full(2**16, -1)
    for label, class_ids in enumerate(_KITTI_CLASS_IDS):
        lookup_table[list(class_ids)] = label
    # The upper half numbers the object.
    numbers = np.fromfile(path, "<u4") & 0xFFFF
    if len(unknown := np.unique(numbers[lookup_table[numbers] < 0])):
        raise ValueError(f"SemanticKITTI has no class {format_truncated_list(unknown.tolist())}")
    return lookup_table[numbers]


def _make_size_error(name: object) -> InputError:
    return InputError(f"{name} is over the limit of {MAX_POINTS:,} points, or 1 GB. Cut it up.")


@contextlib.contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise _make_size_error(path)
    try:
        yield
    except Exception as error:
        raise InputError(f"{path} cannot be read: {str(error) or type(error).__name__}.") from None
