"""Validates label masks against their images and classes, for every format."""

from collections import Counter
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from ...errors import InputError, format_truncated_list
from ..image_io import is_tiff, make_read_error, read_tiff_bands
from ..index import IGNORE_CLASS_NAME, DatasetIndex, LabelEncoding, Sample
from ..labels import is_ignore_value, pack_colors, resolve_label_mapping
from .images import check_images
from .scan import scan_files

# More than any label map has, and few enough to hold for every file.
_MAX_VALUES = 1024


def check_label_maps(dataset: DatasetIndex) -> None:
    """Validate the masks against their images, and set the classes and the pixel counts."""
    if samples := dataset.splits.get("test"):
        dataset.splits["test"] = [sample for sample in samples if sample.labels]
        dataset.skip_samples(
            [s for s in samples if not s.labels], len(samples), "test images have no mask"
        )
    if unlabeled := [sample.image for sample in dataset.samples if not sample.labels]:
        raise InputError(
            f"No mask was found for {format_truncated_list(unlabeled)}. Each image needs a PNG of "
            "the same name, or NAME_mask.png, in its split's mask directory."
        )
    masks = scan_files(dataset.root, [s.labels for s in dataset.samples], inspect_mask, "masks")
    for sample in dataset.samples:
        sample.width, sample.height = masks[sample.labels]["size"]
    check_images(dataset)
    if not dataset.value_to_class:
        mapping = resolve_label_mapping(dataset.class_table, masks, dataset.warnings)
        dataset.value_to_class, dataset.by_color, dataset.has_class_names = mapping
        dataset.classes = list(dict.fromkeys(mapping.value_to_class.values()))
    dataset.content, dataset.unit = "label masks", "pixels"
    for sample in dataset.samples:
        _count_pixels(dataset, sample, masks[sample.labels])
    # Cityscapes publishes its test images with masks that contain no class.
    if not any(sample.counts for sample in dataset.splits.get("test", ())):
        samples = dataset.splits.pop("test", [])
        dataset.skip_samples(samples, len(samples), "test images have no labeled pixel")
    if blank := [sample.labels for sample in dataset.samples if not sample.counts]:
        dataset.warnings.append(f"Every pixel is ignored in {format_truncated_list(blank)}.")


def read_mask(path: str, by_color: bool) -> np.ndarray:
    """Return the (H, W) values of a mask file, or its packed colors if `by_color`."""
    values, _, palette = _decode_mask(path)
    if by_color and values.ndim == 3 and values.shape[2] > 2:
        return pack_colors(values)
    values = values[..., 0] if values.ndim == 3 else values
    if by_color:
        return pack_colors(palette)[values] if len(palette) else values.astype(np.int32) * 0x010101
    return values if values.dtype == np.uint8 else values.astype(np.int32)


def _decode_mask(path: str) -> tuple[np.ndarray, str | None, np.ndarray]:
    """Return the (H, W) or (H, W, channels) pixels, the file format and the (N, 3) palette."""
    if is_tiff(path):
        with tifffile.TiffFile(path) as file:
            pixels, page = read_tiff_bands(file.series[0]), file.series[0].keyframe
            is_jpeg = page.compression == tifffile.COMPRESSION.JPEG
            palette = np.empty((0, 3)) if page.colormap is None else page.colormap.T >> 8
        return (
            pixels[..., 0] if pixels.shape[2] == 1 else pixels,
            "JPEG" if is_jpeg else None,
            palette,
        )
    with Image.open(path) as mask:
        return np.asarray(mask), mask.format, np.reshape(mask.getpalette() or [], (-1, 3))


def inspect_mask(path: str) -> dict[str, Any]:
    """Return a mask's size, and its pixel count and mean thickness per value and per color."""
    try:
        pixels, file_format, palette = _decode_mask(path)
    except Exception as error:
        raise make_read_error(path, error) from None
    size, channels = pixels.shape[1::-1], pixels.shape[2] if pixels.ndim == 3 else 1
    is_gray = channels < 3 and pixels.dtype == np.uint8 and not len(palette)
    if file_format in ("JPEG", "MPO"):
        raise InputError(
            f"{path} is a JPEG, whose compression invents labels. Export the masks again as PNG."
        )
    if pixels.dtype.kind == "f" and (pixels != pixels.round()).any():
        raise InputError(f"{path} contains fractions. A mask contains whole label values.")
    is_rgb = channels >= 3
    if channels in (2, 4) and np.ptp(pixels[..., -1]) and not np.ptp(pixels[..., :-1]):
        raise InputError(f"{path} has its labels in the alpha band. Save them as a gray PNG.")
    if pixels.ndim == 3:
        pixels = pack_colors(pixels) if is_rgb else pixels[..., 0]
    values, counts = _compute_histogram(pixels)
    if len(values) > _MAX_VALUES:
        raise InputError(
            f"{path} has {len(values)} different values, so it is a photograph or was resized with "
            "smoothing. A mask contains one value for each class."
        )
    thicknesses = _compute_thicknesses(pixels, values, counts)
    colors = None
    if is_rgb:
        colors = values
        values = values & 255 if (values == (values & 255) * 0x010101).all() else None
    elif len(palette) and values.max() < len(palette):
        colors = pack_colors(palette[values])
    elif is_gray:
        colors = values * 0x010101
    return {
        "size": list(size),
        "gray": is_gray,
        "counts": counts.tolist(),
        "thicknesses": thicknesses,
        "values": None if values is None else values.tolist(),
        "colors": None if colors is None else colors.tolist(),
    }


def _compute_histogram(pixels: np.ndarray) -> tuple[Any, np.ndarray]:
    if pixels.dtype != np.uint8:
        return np.unique(pixels.astype(np.int32), return_counts=True)
    counts = np.bincount(pixels.ravel())
    return counts.nonzero()[0], counts[counts > 0]


def _compute_thicknesses(pixels: np.ndarray, values: np.ndarray, counts: np.ndarray) -> list[float]:
    """Return each value's mean width: twice its area over the length of its border."""
    pairs = (pixels[1:], pixels[:-1]), (pixels[:, 1:], pixels[:, :-1])
    border_pixels = [
        side[differ] for pair in pairs for differ in [pair[0] != pair[1]] for side in pair
    ]
    borders = np.bincount(values.searchsorted(np.concatenate(border_pixels)), minlength=len(values))
    return (2 * counts / borders.clip(1)).round(2).tolist()


def _count_pixels(dataset: DatasetIndex, sample: Sample, mask: dict[str, Any]) -> None:
    names, by_color = sample.encoding or LabelEncoding(dataset.value_to_class, dataset.by_color)
    if sample.encoding:
        values = mask["values"]
        unknown = [v for v in values or () if v not in names and not is_ignore_value(v)]
        if unknown or values is None:
            found = "colors" if values is None else f"the label {unknown[-1]}"
            raise InputError(f"{sample.labels} contains {found}, which its label_names.txt lacks.")
    rows = zip(
        mask["counts"], mask["thicknesses"], mask["colors" if by_color else "values"], strict=True
    )
    sample.counts, widths = Counter(), []
    for count, width, value in sorted(rows):
        if names.get(value, IGNORE_CLASS_NAME) != IGNORE_CLASS_NAME:
            sample.counts[names[value]] += count
            widths.append(width)
    # The most frequent class is the image's background.
    sample.thicknesses = widths[:-1]
