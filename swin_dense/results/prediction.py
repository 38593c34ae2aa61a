"""The result types. Coordinates are pixels of the image as it is displayed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from ..datasets.index import IGNORE_INDEX
from ..structures.masks import Mask
from ..visualization import drawing


@dataclass(frozen=True)
class Detection:
    """One object. `label` is the index of `name` in the model's classes."""

    name: str
    label: int
    score: float
    box: tuple[float, float, float, float]  # left, top, right, bottom
    mask: Mask | None = field(repr=False)

    @property
    def area(self) -> float:
        """The area of the mask, or else of the box, in pixels."""
        left, top, right, bottom = self.box
        return self.mask.area if self.mask else (right - left) * (bottom - top)


@dataclass(frozen=True)
class Segment:
    """One object of a panoptic prediction, or all the pixels of one stuff class."""

    name: str
    label: int
    is_thing: bool
    box: tuple[int, int, int, int]  # left, top, right, bottom
    mask: Mask = field(repr=False)

    @property
    def area(self) -> int:
        return self.mask.area

    def to_record(self) -> dict[str, Any]:
        """Return all but the label and the mask, as JSON data."""
        return {name: getattr(self, name) for name in ("name", "is_thing", "box", "area")}


@dataclass(frozen=True, eq=False)
class Prediction:
    """A detector fills `objects`, best first. A segmenter fills `labels`.

    A panoptic model fills `segments`, and `labels` with 255 for the pixels in none.
    """

    image: np.ndarray = field(repr=False)  # (H, W, 3) RGB bytes
    classes: Sequence[str] = field(repr=False)
    objects: list[Detection] = field(default_factory=list)
    labels: np.ndarray | None = None  # (H, W): each pixel's index in `classes`
    min_score: float = drawing.DEFAULT_MIN_SCORE  # what `draw` shows by default
    path: str | None = None  # of the image, if it came from a file
    frame: int | None = None  # in a video: the frame number, from 0
    seconds: float | None = None  # in a video: the timestamp
    uncertainty: float | None = None  # a segmenter's expected fraction of wrong pixels
    segments: list[Segment] | None = None

    def draw(
        self, min_score: float | None = None, scores: bool = True, by_class: bool = False
    ) -> Image.Image:
        """Return the overlay.

        Args:
            min_score: the lowest score drawn, by default `self.min_score`.
            scores: append each score to its caption.
            by_class: use one color for each class, and not for each object.
        """
        if self.segments is not None:
            return self._draw_segments(self.segments, by_class)
        if self.labels is not None:
            return drawing.draw_label_map(self.image, self.classes, self.labels)
        annotations = [
            drawing.BoxAnnotation(
                detection.box,
                detection.label,
                drawing.get_label_color(detection.label if by_class else index),
                detection.mask,
                suffix=f" {detection.score:.2f}" * scores,
            )
            for index, detection in enumerate(self.objects)
            if detection.score >= (self.min_score if min_score is None else min_score)
        ]
        return drawing.draw_boxes(self.image, self.classes, annotations[::-1])

    def _draw_segments(self, segments: list[Segment], by_class: bool) -> Image.Image:
        things = [segment for segment in segments if segment.is_thing]
        stuff_labels = np.array(self.labels)
        annotations = []
        for index, thing in enumerate(things):
            pixels, left, top = thing.mask.crop()
            stuff_labels[top:, left:][: pixels.shape[0], : pixels.shape[1]][pixels] = IGNORE_INDEX
            # These colors follow those of the classes, so that a thing differs from its background.
            color = drawing.get_label_color(thing.label if by_class else len(self.classes) + index)
            annotations.append(drawing.BoxAnnotation(thing.box, thing.label, color, thing.mask))
        return drawing.draw_label_map(self.image, self.classes, stuff_labels, annotations)
