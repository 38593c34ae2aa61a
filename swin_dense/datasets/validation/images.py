"""Decodes each image once, to find its size and an ImageFormat that suits the dataset."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...errors import InputError, format_truncated_list
from ..image_io import ImageFormat, compute_fingerprint, decode_image, is_tiff
from ..index import DatasetIndex, ExifConvention
from .scan import scan_files

_ORIENTATION_TAG = 274  # EXIF's tag. From 5 up, it swaps the sides.
_EXTREME_COUNT = 4
# A lone value this many times further out than the rest spans is a marker, such as -9999.
_MARKER_DISTANCE = 20


class ImageInfo(NamedTuple):
    """Width and height are as displayed, after any EXIF rotation."""

    width: int
    height: int
    bands: int
    dtype: str
    extremes: list[float]  # the few lowest and highest values of an image that is not 8-bit
    has_fourth_data_band: bool
    orientation: int
    fingerprint: int


def check_images(dataset: DatasetIndex) -> None:
    """Set each sample's size and fingerprint, and the dataset's image format.

    A size that a sample already has is that of its labels, and must match the displayed image.
    """
    scanned = scan_files(dataset.root, [s.image for s in dataset.samples], _inspect_image, "images")
    infos = {path: ImageInfo(*values) for path, values in scanned.items()}
    rotated, is_confirmed = [], False
    for sample in dataset.samples:
        info, stated = infos[sample.image], (sample.width, sample.height)
        displayed = info.width, info.height
        is_stored_size = stated == displayed[::-1] and info.orientation > 4
        is_tolerated = dataset.exif_convention is ExifConvention.DISPLAYED_WITH_STORED_SIZE
        if all(stated) and stated != displayed and not (is_stored_size and is_tolerated):
            cause = (
                "labeled without its EXIF rotation" if is_stored_size else "resized after labeling"
            )
            raise InputError(
                f"{sample.labels} was made for {stated[0]:g}x{stated[1]:g} pixels, but "
                f"{sample.image} is {info.width}x{info.height} as displayed. It was probably "
                f"{cause}, so its labels would be misplaced. Use the image that was labeled."
            )
        if info.orientation > 1:
            rotated.append(sample.image)
            is_confirmed |= info.orientation > 4 and displayed == stated != displayed[::-1]
        sample.width, sample.height, sample.fingerprint = *displayed, info.fingerprint
    if rotated and not is_confirmed:
        summary = (
            f"{format_truncated_list(rotated)}: EXIF rotates or mirrors {len(rotated)} of "
            f"{len(infos)} images"
        )
        if dataset.exif_convention is ExifConvention.UNKNOWN:
            raise InputError(
                f"{summary}, and nothing shows whether they were labeled before or after that. If "
                "they were labeled as displayed, run `mogrify -auto-orient` on them; if as stored, "
                "`exiftool -Orientation=`."
            )
        dataset.warnings.append(
            f"{summary}. They are read as displayed, as their format's tools do."
        )
    ranges = {
        dtype: _compute_value_range(dtype, infos, dataset.warnings)
        for dtype in sorted({info.dtype for info in infos.values()} - {"uint8"})
    }
    has_band_tiffs = any(map(is_tiff, infos))
    dataset.image_format = ImageFormat(
        _resolve_band_count(infos, dataset.warnings), ranges, has_band_tiffs
    )


def read_exif_orientation(path: str) -> int:
    """Return the orientation from 1 to 8. It is 1 for a TIFF, which is always read as displayed."""
    if is_tiff(path):
        return 1
    with Image.open(path) as header:
        # Asked of a PNG without EXIF, Pillow would decode it.
        tag: Any = header.getexif().get(_ORIENTATION_TAG) if "exif" in header.info else None
    return tag if tag in range(1, 9) else 1


def _inspect_image(path: str) -> ImageInfo:
    image = decode_image(path)
    extremes = [] if image.dtype == np.uint8 else _find_extremes(np.ma.compressed(image))
    image, (height, width, bands) = np.asarray(image), image.shape
    varies = bands == 4 and bool(image[..., 3].min() != image[..., 3].max())
    orientation = read_exif_orientation(path)
    # As the model sees it, so that a copy in another mode is still a copy.
    model_input = image[..., :3] if bands == 4 and not varies else image
    # An alpha band of zeros would hide the whole image, so such a band is data.
    has_data = varies or (bands == 4 and is_tiff(path) and not image[..., 3].any())
    properties = image.dtype.name, extremes, has_data, orientation, compute_fingerprint(model_input)
    return ImageInfo(width, height, bands, *properties)


def _find_extremes(values: np.ndarray) -> list[float]:
    values = values[np.isfinite(values)]
    extremes: list[float] = []
    while values.size and len(extremes) < 2 * _EXTREME_COUNT:
        low, high = values.min(), values.max()
        extremes += [float(low), float(high)]
        values = values[(values > low) & (values < high)]
    return extremes


def _resolve_band_count(infos: Mapping[str, ImageInfo], warnings: list[str]) -> int:
    example = {info.bands: path for path, info in infos.items()}
    with_data = [path for path, info in infos.items() if info.has_fourth_data_band]
    # A blank tile of measurements has no variation either.
    min_count = len(infos) / 2 if all(map(is_tiff, infos)) else len(infos)
    if set(example) <= {1, 3, 4} and not (set(example) == {4} and len(with_data) >= min_count):
        if with_data:
            warnings.append(
                f"A fourth band contains data in only {len(with_data)} of {len(infos)} images, "
                f"so it is taken for transparency and not used: {format_truncated_list(with_data)}."
            )
        return 3
    if len(example) > 1:
        counts = ", ".join(f"{path} has {count}" for count, path in sorted(example.items()))
        raise InputError(f"The images differ in their number of bands: {counts}. Make them agree.")
    warnings.append(f"The images have {min(example)} bands, and the model will take them all.")
    return min(example)


def _compute_value_range(
    dtype: str, infos: Mapping[str, ImageInfo], warnings: list[str]
) -> tuple[float, float]:
    examples = {
        v: path for path, info in infos.items() if info.dtype == dtype for v in info.extremes
    }
    values = sorted(examples) or [0.0]
    for _ in range(_EXTREME_COUNT - 1):
        inner = values[-2] - values[1] if len(values) > _EXTREME_COUNT else np.inf
        for end, neighbor in ((0, 1), (-1, -2)) if np.isfinite(inner) else ():
            if abs(values[end] - values[neighbor]) > _MARKER_DISTANCE * inner:
                marker = values.pop(end)
                warnings.append(
                    f"{examples[marker]} contains the value {marker:g}, far from all others. It is "
                    "taken for no data, and does not count for the scale."
                )
    low, high = values[0], values[-1]
    if low < high and (low < 0 or low > high / 2):
        return low, high  # signed data, or a narrow band such as a thermal camera's
    if dtype.startswith("float"):
        return 0.0, high if 0 < high < 0.1 else max(high, 1.0)
    return 0.0, float(2 ** max(int(high).bit_length(), 8) - 1)  # a 12-bit sensor fills the scale
