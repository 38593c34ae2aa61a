"""Image files of any depth and number of bands, as arrays on the 0 to 255 scale."""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

import cv2
import numpy as np
import tifffile
from PIL import Image

from ..errors import InputError

MAX_PIXELS = 170_000_000
MAX_BANDS = 128
_MAX_CLIPPED_FRACTION = 0.25  # of an image's pixels
_MAX_RANGE_RATIO = 8  # between a dataset's range and the model's


@dataclass(frozen=True)
class ImageFormat:
    """How a dataset's images become input. The default is what mmcv's own loader does."""

    bands: int = 3
    # For each type other than uint8, the values that become 0 and 255.
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # Whether there are TIFFs: mmcv's loader misreads extra bands, and lacks some compressions.
    has_band_tiffs: bool = False

    def __post_init__(self) -> None:
        """Normalize the fields, which may come from an untrusted checkpoint."""
        ranges = {np.dtype(name).name: (float(a), float(b)) for name, (a, b) in self.ranges.items()}
        vars(self).update(
            bands=int(self.bands), ranges=ranges, has_band_tiffs=bool(self.has_band_tiffs)
        )

    @property
    def is_default(self) -> bool:
        return self == ImageFormat()

    def read(self, path: str) -> np.ndarray:
        """Return (H, W, bands): BGR if there are three, and otherwise in the file's order."""
        return self.convert(decode_image(path), path)

    def convert(self, image: np.ndarray, path: str) -> np.ndarray:
        """Convert the decoded (H, W, bands) pixels of the file `path` as `read` does."""
        if self.bands == 3 and image.shape[2] in (1, 3, 4):
            image = image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., 2::-1]
        if image.shape[2] != self.bands:
            raise InputError(f"{path} has {image.shape[2]} bands; the model takes {self.bands}.")
        if image.dtype != np.uint8:
            if image.dtype.name not in self.ranges:
                raise InputError(
                    f"{path} contains {image.dtype.name} values, which the model was not "
                    "trained on. Convert it to the training images' type."
                )
            image = _scale_values(image, *self.ranges[image.dtype.name], path)
        return np.ascontiguousarray(image)

    def check_compatible(self, other: "ImageFormat", source: object) -> None:
        """Raise InputError if images of the format `other`, from `source`, would be saturated."""
        if other.bands != self.bands:
            raise InputError(f"{source} has {other.bands} bands; the model takes {self.bands}.")
        for dtype, (low, high) in other.ranges.items():
            start, end = self.ranges.get(dtype, (0, 0))
            overlap = min(high, end) - max(low, start)
            if overlap < max(high - low, end - start) / _MAX_RANGE_RATIO:
                trained = f"on {start:g} to {end:g}" if dtype in self.ranges else "on none"
                raise InputError(
                    f"{source} has {dtype} values from {low:g} to {high:g}, but the model was "
                    f"trained {trained}. Convert the images to the training images' type and scale."
                )

    def read_rgb(self, path: str) -> np.ndarray:
        """Return (H, W, 3) uint8 RGB, for drawing."""
        return self.to_rgb(self.read(path))

    def to_rgb(self, image: np.ndarray) -> np.ndarray:
        """Convert the result of `read` to (H, W, 3) uint8 RGB."""
        if self.bands == 3:
            return cv2.cvtColor(image.astype(np.uint8, copy=False), cv2.COLOR_BGR2RGB)
        bands = [0, 1, 2] if self.bands > 3 else [0, 0, 0]
        return np.ascontiguousarray(image[..., bands], dtype=np.uint8)


def _scale_values(image: np.ndarray, low: float, high: float, path: str) -> np.ndarray:
    """Map `low` to `high` onto 0 to 255, with 0 for no data."""
    values = np.ma.filled(image.astype(np.float32), np.nan)
    sample = values[::4, ::4]
    sample = sample[np.isfinite(sample)]
    # Without the two extreme values, which may mark missing data.
    inner = sample[(sample > sample.min()) & (sample < sample.max())] if sample.size else sample
    margin = (high - low) / 4
    if (
        inner.size
        and ((inner < low - margin) | (inner > high + margin)).mean() > _MAX_CLIPPED_FRACTION
    ):
        raise InputError(
            f"{path} has values from {inner.min():g} to {inner.max():g}, but the model was trained "
            f"on {low:g} to {high:g}. Convert it to the training images' scale."
        )
    if inner.size > 100 and max(inner.max() - low, 0) < (high - low) / 16:
        warnings.warn(
            f"Some images use under a sixteenth of the range {low:g} to {high:g} that the model "
            "was trained on, and come out almost black. Check their bit depth.",
            stacklevel=1,
        )
    values = np.nan_to_num(values, nan=low, posinf=low, neginf=low).clip(low, high)
    return (values - np.float32(low)) * np.float32(255 / (high - low))


def decode_image(path: str) -> np.ndarray:
    """Return (H, W, bands) in the file's own type and band order, rotated as displayed.

    A TIFF's no-data pixels are masked.
    """
    try:
        image = _decode_tiff(path) if is_tiff(path) else None
        return _decode_with_opencv(path) if image is None else image
    except Exception as error:
        raise make_read_error(path, error) from None


def is_tiff(path: str) -> bool:
    return path.lower().endswith((".tif", ".tiff"))


def make_read_error(path: str, error: Exception) -> InputError:
    """Return the InputError that explains why decoding `path` raised `error`."""
    if isinstance(error, InputError):
        return error
    if isinstance(error, Image.DecompressionBombError):
        return _make_size_error(path)
    if isinstance(error, OSError) and error.strerror:
        return InputError(f"{path} cannot be opened: {error.strerror}.")
    if isinstance(error, Image.UnidentifiedImageError | tifffile.TiffFileError):
        return InputError(f"{path} cannot be read: it is not an image file. Replace or remove it.")
    return InputError(
        f"{path} cannot be read as an image: it is damaged or cut short ({error}). "
        "Replace or remove it."
    )


def compute_fingerprint(values: np.ndarray) -> int:
    """Return a 63-bit hash that survives copying, renaming and lossless re-encoding."""
    digest = hashlib.sha256(np.ascontiguousarray(values).data).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def check_image_size(path: str, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _make_size_error(path)


def _make_size_error(path: str) -> InputError:
    return InputError(
        f"{path} is over the limit of {MAX_PIXELS:,} pixels or {MAX_BANDS} bands. Cut it up."
    )


def _decode_tiff(path: str) -> np.ndarray | None:
    """Return None for a color space that tifffile does not convert to RGB."""
    with tifffile.TiffFile(path) as file:
        page, kinds = file.series[0].keyframe, tifffile.PHOTOMETRIC
        is_jpeg = page.compression == tifffile.COMPRESSION.JPEG
        if page.photometric > kinds.SEPARATED and not is_jpeg and page.photometric < kinds.CFA:
            return None
        image, tag = read_tiff_bands(file.series[0]), get_no_data_value(file.series[0])
        if page.photometric == kinds.PALETTE and page.colormap is not None:
            return (page.colormap.T >> 8).astype(np.uint8)[image[..., 0].astype(np.intp)]
    if image.dtype == bool:
        image = image * np.uint8(255)
    if page.photometric == kinds.MINISWHITE and image.dtype.kind == "u":
        return ~image
    if page.photometric == kinds.SEPARATED and image.dtype == np.uint8 and image.shape[2] >= 4:
        return ((255 - image[..., :3]).astype(np.uint16) * (255 - image[..., 3:4]) // 255).astype(
            np.uint8
        )
    if tag is None or image.dtype == np.uint8:
        return image
    return np.ma.array(image, mask=is_no_data(image, tag))


def read_tiff_bands(series: tifffile.TiffPageSeries) -> np.ndarray:
    """Return (H, W, bands) as displayed, in whatever order the TIFF stores its axes."""
    page = series.keyframe
    pixel_count = page.imagelength * page.imagewidth
    if pixel_count > MAX_PIXELS or series.size > pixel_count * MAX_BANDS:
        raise _make_size_error(page.parent.filehandle.path)
    image = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], [0, 1])
    image, orientation = image.reshape(*image.shape[:2], -1), page.tags.valueof("Orientation", 1)
    image = image.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else image
    return image[
        :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1
    ]


def get_no_data_value(series: tifffile.TiffPageSeries) -> str | None:
    """Return the GDAL_NODATA tag, unless it is absent or not a number."""
    try:
        float(tag := series.keyframe.tags.valueof("GDAL_NODATA"))
    except (TypeError, ValueError):
        return None
    return tag


def is_no_data(image: np.ndarray, tag: str) -> np.ndarray:
    """Return where `image` equals the GDAL_NODATA value `tag`."""
    # The tag is text, and may be rounded.
    tolerance = 1e-5 * abs(float(tag)) if image.dtype.kind == "f" else 0
    low, high = np.float64(tag) - tolerance, np.float64(tag) + tolerance
    return (image >= low) & (image <= high)


def _decode_with_opencv(path: str) -> np.ndarray:
    with Image.open(path) as header:
        check_image_size(path, header.height, header.width)
        has_alpha = header.mode == "RGBA"
    data = np.fromfile(path, np.uint8)
    image = cv2.imdecode(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if image is None:
        raise OSError("decoding failed")
    if image.ndim == 2:
        return image[..., None]
    if has_alpha:
        # This flag keeps the alpha band but ignores EXIF, so use it only where both agree.
        rgba = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
        if rgba is not None and rgba.shape[2] == 4 and np.array_equal(rgba[..., :3], image):
            return rgba[..., [2, 1, 0, 3]]
    return image[..., ::-1]
