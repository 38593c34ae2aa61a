"""Detects a resize that would shrink the labeled objects to a few pixels."""

from collections.abc import Sequence

from ..index import DatasetIndex
from .instances import compute_thickness

# The box that the shipped configs fit an image into, either way up.
DEFAULT_RESIZE_SCALES = {
    "detection": (1333, 800),
    "segmentation": (2048, 512),
    "panoptic": (1333, 800),
}
_MIN_PIXELS = {"detection": 4, "segmentation": 3, "panoptic": 4}
_MAX_LOST_FRACTION = 0.25
# A milder resize is not subject makes them small.
_MAX_HARMFUL_SCALE = 2 / 3


def check_downscale_loss(dataset: DatasetIndex, size: Sequence[int]) -> str | None:
    """Return a message if resizing to `size` makes many objects or regions too thin."""
    min_pixels, lost, total, example = _MIN_PIXELS[dataset.task], 0, 0, None
    for sample in dataset.samples:
        sides = sample.width, sample.height
        scale = min(max(size) / max(sides), min(size) / min(sides))
        total += len(sample.thicknesses) + len(sample.instances)
        if scale < _MAX_HARMFUL_SCALE:
            widths = [*sample.thicknesses, *map(compute_thickness, sample.instances)]
            if count := sum(width * scale < min_pixels for width in widths):
                lost, example = lost + count, (sample, scale)
    if example is None or lost < _MAX_LOST_FRACTION * total:
        return None
    sample, scale = example
    subject = "objects" if dataset.task == "detection" else "labeled structures"
    advice = "Train with --tile 512 to keep the images' own scale, or choose"
    if dataset.task == "panoptic":
        advice = "Cut the images into smaller ones, or choose"
    return (
        f"The resize to {max(size)}x{min(size)} would shrink {lost / total:.0%} of the {subject} "
        f"to under {min_pixels} pixels across: {sample.image} is shrunk {1 / scale:.1f} times. "
        f"{advice} a size with --image-size."
    )
