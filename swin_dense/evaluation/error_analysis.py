"""The error analysis that `test` writes beside the metrics."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from PIL import Image

from ..datasets.image_io import ImageFormat
from ..datasets.index import IGNORE_INDEX, WORST_IMAGE_COUNT
from ..datasets.validation.instances import decode_rle_counts, encode_rle
from ..structures.masks import Mask
from ..utils.files import atomic_write, open_csv_writer
from ..visualization import drawing
from ..visualization.plots import save_figure
from ..visualization.text import find_font
from .detection_errors import IOU_THRESHOLD, DetectionErrors
from .label_errors import iter_object_errors, iter_pixel_errors, save_label_errors
from .tables import save_class_table

_MAX_CURVES, _MAX_CONFUSION_CLASSES = 12, 30  # classes in a plot: the most common
_MAX_IMAGE_SIDE = 2048
_COLORS = {"hit": (60, 220, 60), "false alarm": (255, 170, 0), "missed": (255, 60, 60)}
_IOU_TYPE_NAMES = {"bbox": "boxes", "segm": "masks"}
_SIZES = {"s": "small (under 32x32 pixels)", "m": "medium", "l": "large (over 96x96 pixels)"}


def analyze_detection_errors(metric: Any, image_format: ImageFormat, directory: Path) -> list[str]:
    """Write the results, plots and worst images of `metric`. Return the log messages."""
    errors: DetectionErrors | None = getattr(metric, "errors", None)
    if errors is None:
        return []
    classes = metric.dataset_meta["classes"]
    with atomic_write(directory / "predictions.json") as temp_path, temp_path.open("w") as file:
        file.write("[")
        for index, item in enumerate(metric.iter_coco_results()):
            file.write(("," if index else "") + "\n" + json.dumps(item))
        file.write("\n]\n")
    messages = [_write_detection_analysis(errors, classes, image_format, directory)]
    if mask_errors := metric.compute_mask_errors():
        (mask_directory := directory / "masks").mkdir(exist_ok=True)
        pairs = zip(classes, mask_errors.compute_class_metrics(), strict=True)
        rows = [{"class": name} | values for name, values in pairs]
        save_class_table(rows, mask_directory / "per_class.csv")
        messages.append(
            _write_detection_analysis(mask_errors, classes, image_format, mask_directory)
        )
    return messages + save_label_errors(iter_object_errors(errors, classes), directory)


def analyze_segmentation_errors(
    metric: Any, image_format: ImageFormat, directory: Path
) -> list[str]:
    """Write the confusion, worst images and label errors of `metric`. Return the log messages."""
    if getattr(metric, "confusion", None) is None:
        return []
    classes = metric.dataset_meta["classes"]
    _save_confusion(metric.confusion, classes, "pixels", directory)
    for rank, errors in enumerate(metric.worst_images, start=1):
        image = np.array(
            Image.fromarray(image_format.read_rgb(errors.path)).resize(errors.maps.shape[:0:-1])
        )
        truth, predicted = errors.maps
        marked = np.where(
            ((truth != predicted) & (truth != IGNORE_INDEX))[..., None],
            _COLORS["missed"],
            image // 2,
        )
        panels = [drawing.draw_label_map(image, classes, labels) for labels in errors.maps]
        panels.append(Image.fromarray(marked.astype(np.uint8)))
        titles = "Ground truth", "Prediction", f"Errors: {errors.error_rate:.1%} of the pixels"
        grid = drawing.make_image_grid(list(map(drawing.add_title, panels, titles)))
        _save_worst(grid, rank, errors.path, directory)
    candidates = iter_pixel_errors(metric.image_errors, metric.confusion, classes)
    return save_label_errors(candidates, directory)


def explain_undefined_metrics(metrics: dict[str, float]) -> list[str]:
    """Return a log message for each COCO metric that is -1 for lack of objects."""
    suffixes = {
        key.rpartition("_")[2] for key, value in metrics.items() if "mAP" in key and value == -1
    }
    if "mAP" in suffixes:
        return ["An mAP of -1 means that the split has no objects to score."]
    return [
        f"mAP_{size} is -1 because the split has no {description} objects."
        for size, description in _SIZES.items()
        if size in suffixes
    ]


def _write_detection_analysis(
    errors: DetectionErrors, classes: Sequence[str], image_format: ImageFormat, directory: Path
) -> str:
    """Write the threshold, plots and worst images of `errors`. Return a log message."""
    subject = _IOU_TYPE_NAMES[errors.iou_type]
    with atomic_write(directory / "threshold.json") as temp_path:
        temp_path.write_text(
            json.dumps({"score": errors.threshold, "F1": errors.f1, "IoU": IOU_THRESHOLD}) + "\n"
        )
    condition = f"\n{subject} at IoU {IOU_THRESHOLD}, score ≥ {errors.threshold or 0:.3f}"
    names = [*classes, "(nothing)"]
    _save_confusion(errors.compute_confusion_matrix(), names, "objects", directory, condition)
    _save_curves(errors, classes, directory)
    _, false_positives, false_negatives = errors.count_outcomes(0, len(errors.results))
    error_counts = false_positives + false_negatives
    worst = np.argsort(-error_counts, kind="stable")[:WORST_IMAGE_COUNT]
    for rank, index in enumerate(worst[error_counts[worst] > 0], start=1):
        path = errors.results[index]["img_path"]
        image = _draw_outcomes(errors, index, image_format.read_rgb(path), classes)
        _save_worst(image, rank, path, directory)
    if errors.threshold is None:
        return f"None of the {subject} matches an object, so there is no best score threshold."
    totals = ", ".join(f"{name}: {len(rows)}" for name, rows in errors.group_by_outcome().items())
    return (
        f"The best F1 of the {subject}, {errors.f1:.3f}, is at the score {errors.threshold:.3f} "
        f"({totals})."
    )


def _draw_outcomes(
    errors: DetectionErrors, image_index: int, image: np.ndarray, classes: Sequence[str]
) -> Image.Image:
    masks, annotations, counts = errors.group_masks_by_outcome(), [], []
    for outcome, rows in errors.group_by_outcome().items():
        is_selected, prefix = rows[:, 0] == image_index, f"{outcome}: " * (outcome != "hit")
        counts.append(f"{outcome}: {is_selected.sum()}")
        for row, segmentation in zip(rows[is_selected], masks[outcome][is_selected], strict=True):
            _, x, y, width, height, _, label = row
            mask = _decode_mask(segmentation, *image.shape[:2])
            if mask and mask.area:
                # A model such as SOLO predicts no boxes.
                pixels, x, y = mask.crop()
                height, width = pixels.shape
            box = x, y, x + width, y + height
            annotations.append(
                drawing.BoxAnnotation(box, int(label), _COLORS[outcome], mask, prefix)
            )
    subject = _IOU_TYPE_NAMES[errors.iou_type].capitalize()
    canvas = drawing.draw_boxes(image, classes, annotations)
    return drawing.add_title(canvas, f"{subject} ({', '.join(counts)})")


def _decode_mask(segmentation: Any, height: int, width: int) -> Mask | None:
    """Return COCO polygons or RLE as a `Mask`, or None if there is no polygon of three points."""
    if isinstance(segmentation, list):
        segmentation = [polygon for polygon in segmentation if len(polygon) >= 6]
    if not segmentation:
        return None
    rle = encode_rle(segmentation, height, width)
    return Mask.from_runs(decode_rle_counts(os.fsdecode(rle["counts"])), rle["size"])


def _save_worst(image: Image.Image, rank: int, source: str, directory: Path) -> None:
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    drawing.save_image(image, directory / "worst" / drawing.make_image_filename(rank, source))


def _save_confusion(
    matrix: np.ndarray, names: Sequence[str], unit: str, directory: Path, subtitle: str = ""
) -> None:
    with open_csv_writer(directory / "confusion.csv") as write:
        write([f"true \\ predicted {unit}", *names])
        for name, row in zip(names, matrix.tolist(), strict=True):
            write([name, *row])
    shown = np.sort(_get_most_common(matrix.sum(0) + matrix.sum(1), _MAX_CONFUSION_CLASSES))
    fractions = (matrix / matrix.sum(1, keepdims=True).clip(1))[shown][:, shown]
    side, ticks = 3.5 + 0.42 * len(shown), [_format_class_name(names, label) for label in shown]
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    if len(shown):
        image = axes.imshow(fractions, "Blues", vmin=0, vmax=1)
        figure.colorbar(image, shrink=0.7, label="fraction of the true class")
    for (row, column), count in np.ndenumerate(matrix[shown][:, shown]):
        if count:
            color = "white" if fractions[row, column] > 0.5 else "black"
            options: Any = {"ha": "center", "va": "center", "size": 8, "in_layout": False}
            axes.text(column, row, _format_count(int(count)), color=color, **options)
    axes.set_xticks(range(len(shown)), ticks, rotation=90)
    axes.set_yticks(range(len(shown)), ticks)
    axes.set(xlabel="predicted", ylabel="true", title=f"Number of {unit}{subtitle}")
    save_figure(figure, directory / "confusion.png")


def _save_curves(errors: DetectionErrors, classes: Sequence[str], directory: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    labels = _get_most_common(np.bincount(errors.objects[:, 6].astype(int)), _MAX_CURVES)
    average_precisions, lines, legend = errors.compute_average_precisions(), [], []
    for rank, label in enumerate(labels):
        recall, precision = errors.compute_pr_curve(label)
        # Each curve starts at recall 0. The color cycle has 10 entries.
        points = np.r_[[0] * bool(len(recall)), recall], np.r_[precision[:1], precision]
        lines += axes.plot(*points, linestyle="-" if rank < 10 else "--")
        legend.append(f"{_format_class_name(classes, label)}: AP {average_precisions[label]:.3f}")
    figure.legend(lines, legend, fontsize=8, loc="outside right center")
    title = f"{_IOU_TYPE_NAMES[errors.iou_type].capitalize()} at IoU {IOU_THRESHOLD}"
    if len(labels):
        title += f": mAP {np.nanmean(average_precisions):.3f}"
    axes.set(
        xlabel="recall",
        ylabel="precision",
        xlim=(0, 1),
        ylim=(0, 1.02),
        title=title,
    )
    axes.grid(alpha=0.3)
    save_figure(figure, directory / "precision_recall.png")


def _format_count(count: int) -> str:
    """Return `count` in at most five characters: exact below 10,000, and else to three digits."""
    if count < 10_000:
        return str(count)
    return EngFormatter(sep="")(float(f"{count:.3g}"))


def _get_most_common(counts: np.ndarray, max_count: int) -> np.ndarray:
    order = np.argsort(-counts.astype(np.int64), kind="stable")[:max_count]
    return order[counts[order] > 0]


def _format_class_name(names: Sequence[str], label: int) -> str:
    """matplotlib has one font, and takes a dollar sign for the start of a formula."""
    name = " ".join(names[label].split())[:30]
    return name.replace("$", r"\$") if find_font(name) == find_font("a") else f"class {label}"
