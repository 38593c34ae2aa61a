"""Ranks the labels that a model's predictions contradict, as candidates for correction."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pycocotools import mask as rle

from ..utils.files import open_csv_writer
from .coco import to_detection_rows
from .detection_errors import IOU_THRESHOLD, DetectionErrors
from .uncertainty import rescale_scores

if TYPE_CHECKING:
    from .segmentation import ImageErrors

LABEL_ERRORS_FILENAME = "label_errors.csv"
# A detection that overlaps a label this much, but does not match it, may be the same object.
_MIN_NEARBY_IOU = 0.1
_MIN_OBJECT_SCORE, _MIN_PIXEL_SCORE = 0.1, 0.001


class LabelError(NamedTuple):
    """A candidate. `score` is from 0 to 1, and ranks it."""

    score: float
    file: str
    problem: str
    labeled: str
    predicted: str
    box: Sequence[float] | None = None  # left, top, width, height


def iter_object_errors(errors: DetectionErrors, classes: Sequence[str]) -> Iterator[LabelError]:
    """Yield the suspect labels and the unlabeled detections of every image."""
    if errors.threshold is None:
        return
    hits, _, misses = errors.count_outcomes(6, len(classes))
    recalls = hits / (hits + misses).clip(1)
    objects, crowds = map(_group_by_image, (errors.objects, errors.crowds))
    for index, result in enumerate(errors.results):
        detections = to_detection_rows(index, result, "bbox")
        detections[:, 5] = rescale_scores(detections[:, 5], errors.threshold)
        is_in_crowd = _compute_ious(detections, crowds[index], is_crowd=True) >= IOU_THRESHOLD
        yield from _iter_image_errors(
            result["img_path"], objects[index], detections, is_in_crowd.any(1), classes, recalls
        )


def iter_pixel_errors(
    images: Sequence["ImageErrors"], confusion: np.ndarray, classes: Sequence[str]
) -> Iterator[LabelError]:
    """Yield the pairs of classes that an image confuses more than the other images do.

    The score is the number of excess pixels, as a fraction of the image's labeled pixels.
    """
    for image in images:
        cells, counts = image.cells
        labeled, predicted = np.divmod(cells, len(classes))
        class_counts = np.bincount(labeled, counts)[labeled]
        other_class_counts = confusion.sum(axis=1)[labeled] - class_counts
        rates = (confusion[labeled, predicted] - counts) / other_class_counts.clip(1)
        scores = (counts - rates * class_counts) / counts.sum()
        for index in np.flatnonzero((labeled != predicted) & (scores >= _MIN_PIXEL_SCORE)):
            names = classes[labeled[index]], classes[predicted[index]]
            yield LabelError(float(scores[index]), image.path, "wrong class", *names)


def save_label_errors(candidates: Iterator[LabelError], directory: Path) -> list[str]:
    """Write `candidates` to a table in `directory`, the most likely first. Return log messages."""
    ranking = sorted(candidates, key=lambda error: -error.score)
    with open_csv_writer(directory / LABEL_ERRORS_FILENAME) as write_row:
        write_row(["rank", *LabelError._fields[:-1], "left", "top", "right", "bottom"])
        for rank, (score, *texts, box) in enumerate(ranking, start=1):
            corners = [""] * 4 if box is None else np.r_[box[:2], np.add(box[:2], box[2:])].round(1)
            write_row([rank, round(score, 4), *texts, *corners])
    return [
        f"{LABEL_ERRORS_FILENAME} ranks {len(ranking)} possible label errors. The first is in "
        f"{error.file}: {error.problem}."
        for error in ranking[:1]
    ]


def _iter_image_errors(
    path: str,
    objects: np.ndarray,
    detections: np.ndarray,
    is_in_crowd: np.ndarray,
    classes: Sequence[str],
    recalls: np.ndarray,
) -> Iterator[LabelError]:
    """Yield the candidates of the image `path`.

    Args:
        objects, detections: rows as in `DetectionErrors`, with the threshold at the score 0.5.
        is_in_crowd: for each detection.
        recalls: for each class. The lower it is, the less a missed object counts against a label.
    """
    ious, scores = _compute_ious(detections, objects), detections[:, 5]
    is_unlabeled = (ious.max(axis=1, initial=0) < IOU_THRESHOLD) & ~is_in_crowd
    missing_scores = scores * is_unlabeled * (1 - ious.max(axis=1, initial=0))
    for (_, *box, _, label), iou in zip(objects, ious.T, strict=True):
        is_match, is_same_class = iou >= IOU_THRESHOLD, detections[:, 6] == label
        doubt = 1 - scores.max(where=is_match & is_same_class, initial=0)
        is_nearby = is_same_class & is_unlabeled & (iou >= _MIN_NEARBY_IOU)
        alternatives = scores * ((is_match & ~is_same_class) | is_nearby)
        absence = recalls[int(label)] * (1 - scores.max(where=is_match | is_nearby, initial=0))
        if alternatives.max(initial=0) > absence:
            best = alternatives.argmax()
            problem = "misplaced box" if is_nearby[best] else "wrong class"
            score, predicted = alternatives[best], classes[int(detections[best, 6])]
        else:
            problem, score, predicted = "no object", absence, ""
        if doubt * score >= _MIN_OBJECT_SCORE:
            yield LabelError(doubt * score, path, problem, classes[int(label)], predicted, box)
        if problem == "misplaced box" and doubt > 0.5:
            missing_scores[is_nearby] = 0
    # One object may be detected as several classes.
    while missing_scores.max(initial=0) >= _MIN_OBJECT_SCORE:
        best = missing_scores.argmax()
        _, *box, _, label = detections[best]
        yield LabelError(missing_scores[best], path, "missing label", "", classes[int(label)], box)
        missing_scores[_compute_ious(detections, detections[[best]])[:, 0] >= IOU_THRESHOLD] = 0
        missing_scores[best] = 0  # An empty box does not overlap itself.


def _compute_ious(rows: np.ndarray, other_rows: np.ndarray, is_crowd: bool = False) -> np.ndarray:
    """Return (N, M). For crowds, that is the fraction of each of `rows` that they cover."""
    ious = rle.iou(rows[:, 1:5], other_rows[:, 1:5], [is_crowd] * len(other_rows))
    return np.reshape(ious, (len(rows), len(other_rows)))


def _group_by_image(rows: np.ndarray) -> dict[int, np.ndarray]:
    """Split `rows`, which are sorted by their image."""
    indices, starts = np.unique(rows[:, 0].astype(int), return_index=True)
    return defaultdict(lambda: rows[:0], zip(indices, np.split(rows, starts[1:]), strict=False))
