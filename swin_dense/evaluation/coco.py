"""COCO's average precision, from hotcoco's compiled evaluator."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import hotcoco
import numpy as np

# The evaluator keeps only the matches of each chunk of images, so this bounds its memory.
_CHUNK_SIZE = 200


def compute_precisions(
    truth: Any,
    predictions: Mapping[Any, Mapping[str, Any]],
    category_ids: Sequence[Any],
    iou_type: str,
    iou_thresholds: Sequence[float],
    max_detections: Sequence[int],
) -> np.ndarray:
    """pycocotools' `eval["precision"]`: (IoUs, recalls, classes, areas, limits), -1 if undefined.

    Args:
        truth: a pycocotools `COCO`.
        predictions: for each image id, the result that mmdet's metric keeps.
        category_ids: the id of each label.
        iou_type: "bbox" or "segm".
    """
    params = hotcoco.Params(iou_type)
    params.iou_thrs, params.max_dets = list(iou_thresholds), list(max_detections)
    evaluator = hotcoco.StreamingEval(list_categories(category_ids), iou_type, params=params)
    for chunk in _iter_chunks(truth, predictions, category_ids, iou_type):
        evaluator.update(*chunk)
    finished = evaluator.finalize()
    finished.accumulate()
    assert finished.eval is not None
    return np.asarray(finished.eval["precision"])


def iter_image_matches(
    truth: Any,
    predictions: Mapping[Any, Mapping[str, Any]],
    category_ids: Sequence[Any],
    iou_type: str,
    iou_thresholds: Sequence[float],
    max_detections: Sequence[int],
) -> Iterator[list[dict[str, Any]]]:
    """Yield pycocotools' `evalImgs` of each image and label: one entry for each area range.

    The arguments are those of `compute_precisions`, whose streaming evaluator discards these.
    """
    categories = list_categories(category_ids)
    for images, objects, detections in _iter_chunks(truth, predictions, category_ids, iou_type):
        chunk = hotcoco.COCO({"images": images, "annotations": objects, "categories": categories})
        evaluator = hotcoco.COCOeval(chunk, chunk.load_res(detections), iou_type)
        evaluator.params.iou_thrs = list(iou_thresholds)
        evaluator.params.max_dets = list(max_detections)
        evaluator.evaluate()
        groups: dict[tuple[int, int], list[dict[str, Any]]] = {}
        for entry in filter(None, evaluator.eval_imgs):
            groups.setdefault((entry["image_id"], entry["category_id"]), []).append(entry)
        yield from groups.values()


def list_categories(category_ids: Sequence[Any]) -> list[dict[str, Any]]:
    """Return COCO categories whose ids are the indices into `category_ids`."""
    return [{"id": label, "name": str(label)} for label in range(len(category_ids))]


def _iter_chunks(
    truth: Any,
    predictions: Mapping[Any, Mapping[str, Any]],
    category_ids: Sequence[Any],
    iou_type: str,
) -> Iterator[tuple[Any, Any, Any]]:
    """Yield hotcoco's images, objects and detections, with indices as the ids."""
    labels = {category: label for label, category in enumerate(category_ids)}
    # The order of the ids decides between equal scores.
    numbered, object_ids = list(enumerate(sorted(truth.imgs))), itertools.count(1)
    for start in range(0, len(numbered), _CHUNK_SIZE):
        images, objects, rows = [], [], [np.zeros((0, 7))]
        masks: list[dict[str, Any]] = []
        for image_index, image_id in numbered[start : start + _CHUNK_SIZE]:
            size = {side: int(truth.imgs[image_id][side]) for side in ("width", "height")}
            images.append({"id": image_index, **size})
            objects += [
                {
                    "id": next(object_ids),
                    "image_id": image_index,
                    "category_id": labels[item["category_id"]],
                    "iscrowd": int(is_ignored_object(item, iou_type)),
                    "bbox": item["bbox"],
                    "area": item["area"],
                    **({"segmentation": item["segmentation"]} if iou_type == "segm" else {}),
                }
                for item in truth.imgToAnns[image_id]
                if item["category_id"] in labels
            ]
            if detections := predictions.get(image_id):
                rows.append(to_detection_rows(image_index, detections, iou_type))
                masks += detections["masks"] if iou_type == "segm" else ()
        table = np.concatenate(rows)
        yield images, objects, attach_masks(table, masks) if iou_type == "segm" else table


def is_ignored_object(annotation: Mapping[str, Any], iou_type: str) -> bool:
    """Return whether `annotation` is a crowd, or has no mask while `iou_type` is "segm"."""
    return bool(annotation.get("iscrowd") or (iou_type == "segm" and "mask_is_box" in annotation))


def summarize_precisions(
    table: np.ndarray, iou_thresholds: Sequence[float], max_detections: Sequence[int]
) -> dict[str, float]:
    """Return pycocotools' six mAP values under mmdet's names, -1 where undefined."""
    ious, limits = np.asarray(iou_thresholds), list(max_detections)
    subsets = {
        "mAP": table[..., 0, limits.index(100) if 100 in limits else -1],
        "mAP_50": table[ious == 0.5, ..., 0, -1],
        "mAP_75": table[ious == 0.75, ..., 0, -1],
        **{f"mAP_{size}": table[..., area, -1] for area, size in enumerate("sml", start=1)},
    }
    return {name: compute_mean_precision(precisions, -1.0) for name, precisions in subsets.items()}


def compute_mean_precision(precisions: np.ndarray, undefined: float) -> float:
    """Return the mean of the `precisions` that are not -1, or `undefined` if all are."""
    # Rounded past the guard against dividing by zero, which would keep a perfect score from 1.
    return (
        round(float(precisions[precisions > -1].mean()), 12)
        if (precisions > -1).any()
        else undefined
    )


def compute_precision_recall(
    true_positives: int, false_positives: int, false_negatives: int
) -> dict[str, float]:
    """Return the precision, recall and F1, each NaN if its denominator is 0."""
    totals = {
        "precision": true_positives + false_positives,
        "recall": true_positives + false_negatives,
        "F1": true_positives + (false_positives + false_negatives) / 2,
    }
    return {
        name: round(float(true_positives / total), 3) if total else np.nan
        for name, total in totals.items()
    }


def to_detection_rows(image_index: int, detections: Mapping[str, Any], iou_type: str) -> np.ndarray:
    """Return one image's detections as (N, 7): image, x, y, width, height, score, label."""
    boxes = detections["bboxes"].astype(np.float64)
    scores = (
        detections.get("mask_scores", detections["scores"])
        if iou_type == "segm"
        else detections["scores"]
    )
    columns = np.full(len(boxes), image_index), boxes[:, :2], boxes[:, 2:] - boxes[:, :2], scores
    return np.column_stack([*columns, detections["labels"]])


def attach_masks(rows: np.ndarray, masks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return COCO results without boxes, so that an object's size is its mask's area."""
    return [
        {"image_id": int(row[0]), "score": row[5], "category_id": int(row[6]), "segmentation": mask}
        for row, mask in zip(rows.tolist(), masks, strict=True)
    ]
