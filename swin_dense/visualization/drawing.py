"""Drawing labels and predictions over images, without a display."""

import colorsys
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from ..datasets.index import IGNORE_INDEX
from ..datasets.labels import normalize_class_name
from ..structures.masks import Mask
from ..utils.files import LABELS_TAG, VISUALIZATION_TAG, atomic_write
from .text import render_text

DEFAULT_MIN_SCORE = 0.3
_OPACITY = 0.45
_SMALL_OBJECT_FONT_SIZE = 16
_CAPTION_GRID_SIZE = 256
# At four bytes a character, the name stays within the limit of 255 bytes.
_MAX_STEM_LENGTH = 54


def get_label_color(label: int) -> tuple[int, int, int]:
    """Return an RGB color. Golden-ratio steps keep consecutive labels far apart in hue."""
    color = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.85 - 0.2 * (label // 5 % 3), 1.0)
    red, green, blue = (round(255 * channel) for channel in color)
    return red, green, blue


class BoxAnnotation(NamedTuple):
    """An object to draw. Its caption is the class name between `prefix` and `suffix`."""

    box: Sequence[float]  # left, top, right, bottom
    label: int
    color: tuple[int, int, int]
    mask: Mask | None = None
    prefix: str = ""
    suffix: str = ""


def draw_boxes(
    image: np.ndarray,
    classes: Sequence[str],
    annotations: Sequence[BoxAnnotation],
    points: Sequence[BoxAnnotation] = (),
) -> Image.Image:
    """Draw over an RGB `image` (H, W, 3). Later annotations and their captions have priority.

    Each of `points` gets only a caption, centered on its empty box.
    """
    canvas = Image.fromarray(image)
    for annotation in annotations:
        if annotation.mask and annotation.mask.area:
            pixels, left, top = annotation.mask.crop()
            canvas.paste(
                annotation.color, (left, top), Image.fromarray(pixels * np.uint8(255 * _OPACITY))
            )
    # On a very large image, the text is sized by the objects and not by the image.
    sides = [max(box[2] - box[0], box[3] - box[1]) for box, *_ in annotations]
    size = _compute_font_size(canvas)
    if sides:
        size = min(size, max(_SMALL_OBJECT_FONT_SIZE, int(np.median(sides)) // 6))
    painter, captions = ImageDraw.Draw(canvas), _CaptionLayout(canvas, classes, size)
    for box, _, color, *_ in annotations:
        corners = (box[0], box[1], max(box[0], box[2]), max(box[1], box[3]))
        painter.rectangle(corners, outline=color, width=max(1, size // 7))
    for annotation in reversed(annotations):
        captions.add(annotation)
    for point in points:
        captions.add(point, centered=True)
    return canvas


def draw_label_map(
    image: np.ndarray,
    classes: Sequence[str],
    labels: np.ndarray,
    annotations: Sequence[BoxAnnotation] = (),
) -> Image.Image:
    """Draw `labels` (H, W), then `annotations`, naming each class at its innermost point."""
    palette = np.array(
        [get_label_color(label) for label in range(max(len(classes), IGNORE_INDEX + 1))], np.uint8
    )
    blend = cv2.addWeighted(image, 1 - _OPACITY, palette.take(labels, axis=0), _OPACITY, 0)
    unpainted = [label for label in range(len(palette)) if _is_unpainted(classes, label)]
    np.copyto(blend, image, where=np.isin(labels, unpainted)[..., None])
    points, step = [], max(1, max(labels.shape) // _CAPTION_GRID_SIZE)
    coarse = labels[step // 2 :: step, step // 2 :: step]
    for label in [label for label in np.unique(coarse).tolist() if label not in unpainted]:
        region = np.pad(coarse == label, 1).astype(np.uint8)
        depth = cv2.distanceTransform(region, cv2.DIST_L1, 3)
        y, x = divmod(int(depth.argmax()), depth.shape[1])
        center = [(x - 0.5) * step, (y - 0.5) * step]
        points.append(BoxAnnotation(center * 2, label, get_label_color(label)))
    return draw_boxes(blend, classes, annotations, points)


def add_title(image: Image.Image, title: str) -> Image.Image:
    """Return `image` below a white strip with `title`, which is scaled down if it is too wide."""
    bitmap = render_text(title, max(14, image.width // 36))
    assert bitmap is not None, "matplotlib's font has the characters of every title."
    strip_height = round(1.2 * bitmap.height)
    if bitmap.width > image.width:
        bitmap = bitmap.resize((image.width, max(1, bitmap.height * image.width // bitmap.width)))
    canvas = Image.new("RGB", (image.width, strip_height + image.height), "white")
    canvas.paste(image, (0, strip_height))
    corner = (image.width - bitmap.width) // 2, (strip_height - bitmap.height) // 2
    canvas.paste("black", corner, bitmap)
    return canvas


def concat_images(left: Image.Image, right: Image.Image) -> Image.Image:
    """Return two images of equal height side by side."""
    canvas = Image.new("RGB", (left.width + 4 + right.width, left.height), "white")
    canvas.paste(left)
    canvas.paste(right, (left.width + 4, 0))
    return canvas


def make_image_grid(images: Sequence[Image.Image]) -> Image.Image:
    """Return `images` in rows of up to four."""
    columns = min(len(images), 4)
    width, height = (max(image.size[axis] for image in images) + 4 for axis in (0, 1))
    grid = Image.new("RGB", (width * columns, height * math.ceil(len(images) / columns)), "white")
    for index, image in enumerate(images):
        grid.paste(image, (index % columns * width, index // columns * height))
    return grid


def save_image(canvas: Image.Image, path: Path) -> None:
    """Save a tagged label map if `path` ends in .png, and otherwise a tagged JPEG."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temp_path:
        if path.suffix == ".png":
            (tags := PngInfo()).add_text("Comment", LABELS_TAG)
            canvas.save(temp_path, "PNG", compress_level=3, pnginfo=tags)
        else:
            canvas.save(temp_path, "JPEG", quality=90, comment=VISUALIZATION_TAG)


def make_image_filename(index: int, image_path: str) -> str:
    """Return a numbered name, since images in different directories may share one."""
    return f"{index:05d}_{Path(image_path).stem[:_MAX_STEM_LENGTH]}.jpg"


def _compute_font_size(canvas: Image.Image) -> int:
    return max(11, min(canvas.size) // 40)


def _is_unpainted(classes: Sequence[str], label: int) -> bool:
    """Return whether `label` is ignored or the background, which are not painted."""
    if label >= len(classes):
        return True
    is_binary_background = classes[label] == "0" and len(classes) == 2
    return is_binary_background or normalize_class_name(classes[label]) == "background"


class _CaptionLayout:
    """Draws each caption at the first unoccupied position beside its box, if there is one."""

    def __init__(self, canvas: Image.Image, classes: Sequence[str], size: int) -> None:
        self.canvas, self.classes, self.size = canvas, classes, size
        self.is_occupied = np.zeros(canvas.size[::-1], bool)

    def add(self, annotation: BoxAnnotation, centered: bool = False) -> None:
        # A name that no font can show is given as its label.
        names = self.classes[annotation.label], f"class {annotation.label}"
        bitmap = next(
            filter(
                None,
                (render_text(annotation.prefix + n + annotation.suffix, self.size) for n in names),
            )
        )
        (left, top, right, bottom), (width, height) = annotation.box, bitmap.size
        xs = [left - width / 2] if centered else [left, right - width]
        ys = (
            [top + n * height for n in (-0.5, 0.5, -1.5)]
            if centered
            else [top - height, top, bottom, bottom - height, top + height, top - 2 * height]
        )
        for caption_y, caption_x in itertools.product(ys, xs):
            x = max(0, min(int(caption_x), self.canvas.width - width))
            y = max(0, min(int(caption_y), self.canvas.height - height))
            if not (region := self.is_occupied[y : y + height, x : x + width]).any():
                region[:] = True
                self.canvas.paste(annotation.color, (x - 1, y, x + width + 1, y + height))
                self.canvas.paste("black", (x, y), bitmap)
                return
