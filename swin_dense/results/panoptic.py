"""Panoptic predictions, and their files in COCO's panoptic format."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..datasets.index import IGNORE_INDEX
from ..structures.masks import Mask
from ..structures.segments import SegmentMap, map_segment_ids, measure_segments
from ..visualization.drawing import save_image
from .prediction import Prediction, Segment
from .writers import CocoWriter, ImageWriter, check_label_paths, to_coco_box

# An odd factor gives consecutive segments distinct ids, whose colors are far apart.
_ID_FACTOR = 0x9E3779


def build_panoptic_prediction(
    image: np.ndarray, classes: Sequence[str], segment_map: SegmentMap, thing_ids: Collection[int]
) -> Prediction:
    """Return the prediction with the `segments` and the `labels` of `segment_map`."""
    ids, segments = segment_map.ids, []
    for key, _, left, top, right, bottom in measure_segments(ids).tolist():
        if (label := segment_map.labels.get(key)) is not None:
            mask = Mask.from_crop(ids[top:bottom, left:right] == key, ids.shape, left, top)
            box = left, top, right, bottom
            segments.append(Segment(classes[label], label, key in thing_ids, box, mask))
    labels = map_segment_ids(ids, segment_map.labels, IGNORE_INDEX).astype(np.uint8)
    return Prediction(image, classes, labels=labels, segments=segments)


class PanopticWriter(CocoWriter):
    """Writes a PNG of segment ids for each image, and their classes into the one COCO file."""

    def get_output_paths(self) -> list[Path]:
        return [*super().get_output_paths(), *self._list_png_paths()]

    def open(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        check_label_paths(self._list_png_paths())
        return super().open()

    def list_categories(self) -> list[dict[str, Any]]:
        categories = super().list_categories()
        thing_count = len(categories) - self.output_labels.stuff_count
        return [item | {"isthing": int(n < thing_count)} for n, item in enumerate(categories)]

    def write(self, path: Path, prediction: Prediction) -> None:
        pixels, records = np.zeros((*prediction.image.shape[:2], 3), np.uint8), []
        segments = prediction.segments or []
        for number, segment in enumerate(segments, start=1):
            segment_id = number * _ID_FACTOR % 2**24
            mask, left, top = segment.mask.crop()
            region = pixels[top : top + mask.shape[0], left : left + mask.shape[1]]
            region[mask] = list(segment_id.to_bytes(3, "little"))
            category_id = self.output_labels.category_ids[segment.label]
            geometry = {"bbox": to_coco_box(segment.box), "area": segment.area, "iscrowd": 0}
            records.append({"id": segment_id, "category_id": category_id, **geometry})
        save_image(Image.fromarray(pixels), self._get_path("labels", path, ".png"))
        ImageWriter.write(self, path, prediction)
        image_id = self.add_image(path, prediction, [segment.to_record() for segment in segments])
        png_name = f"{self.names[path]}.png"
        self.add_annotation({"image_id": image_id, "file_name": png_name, "segments_info": records})

    def _list_png_paths(self) -> list[Path]:
        return [self._get_path("labels", path, ".png") for path in self.names]
