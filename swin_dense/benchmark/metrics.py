"""The metrics that a comparison reports."""

from typing import NamedTuple


class MetricGroup(NamedTuple):
    """Metrics that share a table. The first is the primary one."""

    name: str
    titles: dict[str, str]  # by OpenMMLab's key
    scale: int = 1  # converts a value to percent
    prefix: str = ""  # tells a title from that of another group

    @property
    def primary_key(self) -> str:
        return next(iter(self.titles))


def _define_coco_group(name: str, iou_type: str) -> MetricGroup:
    titles = {"": "AP", "_50": "AP50", "_75": "AP75", "_s": "APs", "_m": "APm", "_l": "APl"}
    keyed = {f"coco/{iou_type}_mAP{suffix}": title for suffix, title in titles.items()}
    return MetricGroup(name, keyed, 100, f"{name.lower()} ")


METRIC_GROUPS = (
    _define_coco_group("Box", "bbox"),
    _define_coco_group("Mask", "segm"),
    MetricGroup("Segmentation", {"mIoU": "mIoU", "mAcc": "mAcc"}),
    MetricGroup("Panoptic", {f"coco_panoptic/PQ{s}": f"PQ{s[1:]}" for s in ("", "_th", "_st")}),
)
METRIC_KEYS = tuple(key for group in METRIC_GROUPS for key in group.titles)
