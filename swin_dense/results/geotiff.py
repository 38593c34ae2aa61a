"""Label maps with the georeferencing and the no-data pixels of their image."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ..datasets.image_io import get_no_data_value, is_no_data, is_tiff, read_tiff_bands
from ..utils.files import LABELS_TAG, atomic_write

# Pixel scale, tie points, transformation, the three parts of the keys, and RPC coefficients.
_GEO_TAGS = 33550, 33922, 34264, 34735, 34736, 34737, 50844
_ORIENTATION_TAG, _NO_DATA_TAG = 274, 42113


def read_geotiff_tags(path: Path) -> list[Any]:
    """Return the georeferencing as tifffile's `extratags`, which is empty for other images."""
    if not (is_tiff(str(path)) and path.is_file()):
        return []
    try:
        with tifffile.TiffFile(path) as file:
            tags = file.pages.first.tags
            codes = [code for code in _GEO_TAGS if code in tags]
            if codes and _ORIENTATION_TAG in tags:
                codes.append(_ORIENTATION_TAG)
            return [_copy_tag(tags[code]) for code in codes]
    except Exception:
        return []  # Reading its pixels reports the error.


def read_no_data_mask(path: Path, band_count: int) -> np.ndarray | None:
    """Return (H, W), true where every band is NaN or the no-data value, or where alpha is zero.

    Args:
        band_count: the bands that the model takes. These are data, even if tagged as alpha.
    """
    if not is_tiff(str(path)):
        return None
    with tifffile.TiffFile(path) as file:
        series, page = file.series[0], file.pages.first
        no_data = get_no_data_value(series)
        has_alpha = any(page.extrasamples[-1:]) and page.samplesperpixel != band_count
        if not (no_data or has_alpha or series.dtype.kind == "f"):
            return None
        bands = read_tiff_bands(series)
    is_missing = np.isnan(bands) | (is_no_data(bands, no_data) if no_data else False)
    return is_missing.all(axis=2) | (has_alpha and bands[..., -1] == 0)


def save_geotiff(
    values: np.ndarray, no_data: int, tags: list[Any], path: Path, colors: np.ndarray | None = None
) -> None:
    """Save `values` (H, W) with `tags`. `colors` (N, 3) is a palette for the values from 0."""
    # Georeferencing describes the stored raster, and `values` are oriented as displayed.
    orientation = next((tag[3] for tag in tags if tag[0] == _ORIENTATION_TAG), 1)
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    values, colormap = values.T if orientation in (5, 6, 7, 8) else values, None
    if colors is not None:
        values = values.astype(np.uint8 if len(colors) <= 256 else np.uint16)
        colormap = np.zeros((3, 256**values.itemsize), np.uint16)
        colormap[:, : len(colors)] = 257 * colors.T.astype(np.uint16)
    with atomic_write(path) as temp_path:
        tifffile.imwrite(
            temp_path,
            values,
            colormap=colormap,
            compression="zlib",
            tile=(256, 256),
            description=LABELS_TAG,
            metadata=None,
            extratags=[*tags, (_NO_DATA_TAG, "s", 0, str(no_data), True)],
        )


def _copy_tag(tag: tifffile.TiffTag) -> tuple[Any, ...]:
    if tag.dtype == tifffile.DATATYPE.ASCII:
        # The stored bytes keep the text's encoding, and the offsets that the keys refer to.
        return tag.astuple()
    return tag.code, tag.dtype, tag.count, tag.value, True
