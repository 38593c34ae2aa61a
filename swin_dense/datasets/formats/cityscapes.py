"""Cityscapes: leftImg8bit/ beside gtFine/, from its authors or from CVAT."""

import re

from ..data_config import DataConfig
from ..declarations import ClassTable, read_class_table
from ..file_index import FileIndex
from ..index import DatasetIndex
from .base import Claim
from .masks import build_mask_index

LAYOUT_DESCRIPTION = "Cityscapes' leftImg8bit/ beside gtFine/"
_IMAGE = re.compile(r"(.*?)(?:imgsFine/)?leftImg8bit/(.+)_leftImg8bit\.\w+")
# The label ids of the 19 classes that the benchmark scores, in the order of their train ids.
_SCORED_IDS = 7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33
_LABEL_ID_COUNT = 34


def claim_files(files: FileIndex, _: DataConfig | None) -> Claim | None:
    """Claim the images that have a labelIds or labelTrainIds file."""
    images = set(files.images)
    prefixes = {
        name: f"{match[1]}gtFine/{match[2]}_gtFine_label"
        for name in files.images
        if (match := _IMAGE.fullmatch(name))
    }
    label_ids, train_ids = (
        {name: prefix + suffix for name, prefix in prefixes.items() if prefix + suffix in images}
        for suffix in ("Ids.png", "TrainIds.png")
    )
    has_table = bool(files.filter_by_suffix("label_colors.txt"))
    has_train_ids = not has_table and len(train_ids) >= len(label_ids)
    labels = train_ids if has_train_ids else label_ids

    def read() -> DatasetIndex:
        from mmseg.utils.class_names import cityscapes_classes

        dataset = build_mask_index(files, labels, {name for name in images if "_gtFine_" in name})
        values = range(len(_SCORED_IDS)) if has_train_ids else _SCORED_IDS
        names = dict(zip(values, cityscapes_classes(), strict=True))
        ignored = () if has_train_ids else range(_LABEL_ID_COUNT)
        table = read_class_table(files, dataset) if has_table else None
        table = table or ClassTable(files.root, names, ignored_values=ignored)
        dataset.class_table = table._replace(colors=None)
        return dataset

    return Claim(labels, read) if labels else None
