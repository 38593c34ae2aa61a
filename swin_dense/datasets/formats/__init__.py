"""Dataset formats. Each module has a LAYOUT_DESCRIPTION and a `claim_files` function."""

from types import ModuleType
from typing import NamedTuple

from . import (
    cityscapes,
    coco,
    coco_panoptic,
    labelme,
    labelme_export,
    masks,
    point_clouds,
    voc,
    yolo,
)


class DatasetFormat(NamedTuple):
    """A format's module, and the tasks that it can supply, of which the first is its own."""

    module: ModuleType
    tasks: tuple[str, ...]


_OBJECT_TASKS = "detection", "segmentation"
FORMATS = {
    "coco": DatasetFormat(coco, _OBJECT_TASKS),
    "voc": DatasetFormat(voc, _OBJECT_TASKS),
    "labelme": DatasetFormat(labelme, _OBJECT_TASKS),
    "yolo": DatasetFormat(yolo, _OBJECT_TASKS),
    "coco-panoptic": DatasetFormat(coco_panoptic, ("panoptic",)),
    "masks": DatasetFormat(masks, ("segmentation",)),
    "cityscapes": DatasetFormat(cityscapes, ("segmentation",)),
    "labelme-export": DatasetFormat(labelme_export, ("segmentation",)),
    "points": DatasetFormat(point_clouds, ("points",)),
}
