import math
from types import SimpleNamespace

from swin_dense.evaluation import tables
from tests.helpers import read_table_rows


def test_format_overall_table_wraps_columns_and_keeps_small_values():
    metrics = {f"coco/class{index}_precision": index / 100 for index in range(80)} | {"mse": 1.5e-5}
    text = tables.format_overall_table(metrics)
    rows = read_table_rows(text)
    assert max(map(len, text.splitlines())) < 220
    assert [float(cell) for row in rows[1:-2:2] for cell in row[2:]] == [*metrics.values()][:80]
    assert rows[-2:] == [["class", "mse"], ["all", "1.5e-05"]]


def test_format_class_table_starts_with_overall_row_and_omits_undefined_classes():
    per_class = [
        {"class": "road", "IoU": 50.0, "Acc": math.nan, "F1": 0.5},
        {"class": "sky", "IoU": math.nan, "Acc": math.nan, "F1": math.nan},
    ]
    metric = SimpleNamespace(per_class=per_class, pooled_metrics={"F1": 0.25})
    text = tables.format_class_table([metric], {"aAcc": 90.0, "mIoU": 41.0, "val/mAcc": 62.5})
    assert read_table_rows(text)[1:] == [
        ["all", "41.00", "62.50", "0.250"],
        ["road", "50.00", "", "0.500"],
    ]
    assert tables.format_class_table([object()], {"mse": 1.0}) == ""
