"""What `test`, `predict` and a running `train` show."""

import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import swin_dense
from swin_dense.engine.hooks import report
from swin_dense.evaluation import error_analysis
from swin_dense.evaluation.detection_errors import DetectionErrors
from swin_dense.visualization import drawing
from tests.helpers import (
    DETECTOR,
    HIGH_LR_OPTIONS,
    SEGMENTER,
    inject_at_step,
    read_log,
    read_table_rows,
)


@pytest.fixture(scope="module")
def detector(shapes, tmp_path_factory):
    settings = dict(data=shapes, image_size=(64, 64), seed=0, cfg_options=HIGH_LR_OPTIONS)
    return swin_dense.train(
        DETECTOR, max_iters=40, work_dir=tmp_path_factory.mktemp("run"), **settings
    )


def read_csv_rows(path):
    return list(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("seed", range(6))
def test_detection_errors_threshold_maximizes_f1(seed):
    random, truth = np.random.default_rng(seed), COCO()
    # Cells that do not overlap: each has an object or none, and a detection or none. 3 is a crowd.
    true_labels, predicted_labels = random.integers(-1, 3, (2, 3, 10))
    scores, true_labels[0, 0] = random.integers(1, 9, true_labels.shape) / np.float32(10), 3
    boxes = np.array([[20 * n, 0, 20 * n + 10, 10] for n in range(10)], np.float32)
    objects = [
        dict(
            image_id=i,
            category_id=predicted_labels[0, 0] % 3 if c == 3 else c,
            bbox=[20 * n, 0, 10, 10],
            area=100,
            iscrowd=c == 3,
        )
        for (i, n), c in np.ndenumerate(true_labels)
        if c >= 0
    ]
    truth.dataset = {"annotations": [one | {"id": n} for n, one in enumerate(objects)]}
    truth.createIndex()
    predictions = {
        i: dict(img_id=i, bboxes=boxes[row >= 0], scores=scores[i, row >= 0], labels=row[row >= 0])
        for i, row in enumerate(predicted_labels)
    }
    errors = DetectionErrors(truth, predictions, [0, 1, 2])

    def f1(min_score):
        kept = (predicted_labels >= 0) & (scores >= min_score) & (true_labels < 3)
        return (
            2 * (kept & (predicted_labels == true_labels)).sum() / (kept.sum() + len(objects) - 1)
        )

    assert errors.f1 == pytest.approx(max(map(f1, scores.flat))) == f1(errors.threshold)
    true_positives, _, false_negatives = errors.count_outcomes(6, 3)
    assert np.array_equal(
        true_positives + false_negatives, np.bincount(true_labels[true_labels >= 0])[:3]
    )
    assert np.array_equal(errors.compute_confusion_matrix().diagonal()[:3], true_positives)


@pytest.fixture
def saved_figures(monkeypatch):
    """The figures that the error analysis saves, by their paths."""
    figures, save_figure = {}, error_analysis.save_figure

    def record_figure(figure, path):
        figures[path] = figure
        save_figure(figure, path)

    monkeypatch.setattr(error_analysis, "save_figure", record_figure)
    return figures


def test_detection_errors_match_masks_by_mask_iou():
    # Two triangles with one bounding box, and an object that has only a box.
    upper, lower, square = (
        [0, 0, 20, 0, 0, 20],
        [20, 20, 20, 0, 0, 20],
        [0, 0, 20, 0, 20, 20, 0, 20],
    )
    common = dict(category_id=0, bbox=[0, 0, 20, 20], area=200)
    annotations = [dict(common, id=n, image_id=n, segmentation=[upper]) for n in range(3)]
    annotations[2].update(segmentation=[square], mask_is_box=True)
    truth = COCO()
    images = [dict(id=n, width=30, height=24) for n in range(3)]
    truth.dataset = {"images": images, "annotations": annotations}
    truth.createIndex()
    predictions = {
        n: dict(img_id=n, bboxes=np.array([[0, 0, 20, 20.0]]), labels=np.array([0]))
        | dict(scores=np.array([0.5 + n / 10]), masks=coco_mask.frPyObjects([polygon], 24, 30))
        for n, polygon in enumerate([upper, lower, upper])
    }
    assert DetectionErrors(truth, predictions, [0]).f1 == 1
    errors = DetectionErrors(truth, predictions, [0], "segm")
    image_indices = {name: rows[:, 0].tolist() for name, rows in errors.group_by_outcome().items()}
    assert image_indices == {"hit": [0], "false alarm": [1], "missed": [1]}
    assert errors.compute_confusion_matrix()[0].tolist() == [1, 1]
    assert errors.compute_average_precisions() == [pytest.approx(0.5 * 51 / 101)]
    black = np.zeros((24, 30, 3), np.uint8)
    pixels = np.asarray(error_analysis._draw_outcomes(errors, 0, black, [" "]))[-24:]
    assert pixels[14, 2].any() and not pixels[17, 17].any()
    (polygons,) = errors.group_masks_by_outcome()["missed"]
    decoded = error_analysis._decode_mask(polygons, 24, 30).array()
    assert np.array_equal(decoded, truth.annToMask(annotations[1]))

    for detections in predictions.values():
        detections.update({key: detections[key][:0] for key in detections.keys() - {"img_id"}})
    assert DetectionErrors(truth, predictions, [0], "segm").compute_average_precisions() == [0]


def test_train_validates_short_run_repeatedly_and_logs_best_metrics(detector):
    rows = report.read_history(detector.work_dir)
    assert [row["step"] for row in rows if "val" in row] == [8, 16, 24, 32, 40]
    summary = read_table_rows(read_log(detector.work_dir).split("Metrics of best.pth")[1])
    box_map, mask_map = (f"{detector.metrics[f'coco/{name}_mAP']:.3f}" for name in ("bbox", "segm"))
    assert summary[1][:3] == ["all", "coco/bbox_mAP", box_map]
    assert summary[4][:3] == ["all", box_map, mask_map]


def test_detection_report_matches_metrics_and_predictor_threshold(
    detector, shapes, cli, saved_figures
):
    printed = cli("test", detector.best, "--data", shapes, "--out", "scores.json")
    assert "mAP_l is -1 because" in printed and "The best F1" in printed
    header, *overall_rows = read_table_rows(printed)[:3]
    assert {
        row[1] + name.removeprefix("mAP"): float(cell)
        for row in overall_rows
        for name, cell in zip(header[2:], row[2:], strict=True)
    } == pytest.approx(detector.metrics, abs=5e-4)
    assert "coco/bbox_mAP:" not in printed
    assert "coco/bbox_mAP:" in "".join(path.read_text() for path in Path().rglob("*.log"))
    for name, directory in (("bbox", Path("scores_report")), ("segm", Path("scores_report/masks"))):
        figure = saved_figures[directory / "precision_recall.png"]
        legend = [float(text.get_text().split("AP")[1]) for text in figure.legends[0].texts]
        assert np.mean(legend) == pytest.approx(detector.metrics[f"coco/{name}_mAP_50"], abs=5e-4)
        counts = [n for row in read_csv_rows(directory / "confusion.csv")[1:] for n in row[1:]]
        texts = saved_figures[directory / "confusion.png"].axes[0].texts
        assert [text.get_text() for text in texts] == [n for n in counts if n != "0"]
        assert [*directory.glob("worst/00001_*.jpg")]
    directory, truth = Path("scores_report"), COCO(shapes / "instances_val.json")
    truth.dataset["info"] = {}
    scoring = COCOeval(truth, truth.loadRes(str(directory / "predictions.json")), "bbox")
    for step in (scoring.evaluate, scoring.accumulate, scoring.summarize):
        step()
    assert scoring.stats[0] == pytest.approx(detector.metrics["coco/bbox_mAP"])
    assert read_csv_rows(directory / "per_class.csv")[0][-3:] == ["precision", "recall", "F1"]
    assert sum(
        int(n) for row in read_csv_rows(directory / "confusion.csv")[1:4] for n in row[1:]
    ) == len(truth.anns)
    assert len([*directory.glob("*.png")]) == 2 and [*directory.glob("worst/00001_*.jpg")]

    threshold = json.loads((directory / "threshold.json").read_text())["score"]
    results = swin_dense.Predictor(detector.best)(shapes / "images/val")
    assert [(Path(r.path).stem, r.min_score) for r in results] == [
        (f"000{n}", threshold) for n in range(3)
    ]
    scores = [one.score for one in results[0].objects]
    assert (
        len(swin_dense.Predictor(detector.best, min_score=scores[1])(results[0].path).objects) == 2
    )


def test_segmentation_report_matches_metrics(command, cli, shapes):
    cli(*command(SEGMENTER, "--max-iters", 2))
    scores = swin_dense.evaluate("run/best.pth", data=shapes, out="scores.json")
    matrix = np.array([row[1:] for row in read_csv_rows("scores_report/confusion.csv")[1:]], int)
    assert matrix.sum() == 3 * 64 * 64 and len([*Path("scores_report/worst").iterdir()]) == 3
    assert 100 * matrix.trace() / matrix.sum() == pytest.approx(scores["aAcc"], abs=0.01)


def test_confusion_counts_are_abbreviated_to_three_digits():
    counts = 7, 9999, 10_000, 123_456, 999_999, 2_340_000_000
    expected = ["7", "9999", "10k", "123k", "1M", "2.34G"]
    assert list(map(error_analysis._format_count, counts)) == expected


@pytest.mark.parametrize("width", [1, 40, 900])
def test_add_title_keeps_image_and_width(width):
    image = Image.new("RGB", (width, 30), "blue")
    pixels = np.asarray(drawing.add_title(image, "Prediction, score ≥ 0.500"))
    assert np.array_equal(pixels[-30:], image) and pixels[:-30].min() < 255


def test_predict_video_gives_the_results_of_each_frame(detector, shapes, cli):
    content = torch.load(detector.best)
    content["meta"]["dataset_meta"]["classes"] = ["=1+1", "@b", "-c"]
    torch.save(content, "named.pth")
    frames, writer = sorted((shapes / "images/val").iterdir()), cv2.VideoWriter()
    writer.open("clip.avi", cv2.VideoWriter.fourcc(*"FFV1"), 5, (64, 64))
    for path in frames:
        writer.write(cv2.imread(str(path)))
    writer.release()
    Path("broken.mp4").write_text("no video")
    message = cli("predict", "named.pth", "clip.avi", "broken.mp4", "--out", "out", status=2)
    assert "broken.mp4 cannot be read as a video" in message
    assert sorted(path.name for path in Path("out/videos").iterdir()) == ["clip.jsonl", "clip.mp4"]
    lines = [json.loads(line) for line in Path("out/videos/clip.jsonl").read_text().splitlines()]
    expected = [
        [list(one.box) for one in r.objects] for r in swin_dense.Predictor("named.pth")(frames)
    ]
    assert [[one["box"] for one in line["objects"]] for line in lines] == expected
    assert [line["seconds"] for line in lines] == [0, 0.2, 0.4]
    drawn = cv2.VideoCapture("out/videos/clip.mp4")
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (3, 5)
    rows = read_csv_rows("out/objects.csv")[1:]
    assert len(rows) == sum(map(len, expected)) > 0 and all(row[2].startswith("'") for row in rows)


def test_captions_keep_apart_and_the_background_stays():
    image, colors = (
        np.full((200, 200, 3), 255, np.uint8),
        [drawing.get_label_color(n) for n in range(3)],
    )
    marks = [drawing.BoxAnnotation((50, 50, 150, 150), 0, color) for color in colors]
    pixels = np.asarray(drawing.draw_boxes(image, ["person"], marks))
    assert all((pixels == color).all(axis=2).sum() > 150 for color in colors)
    labels = np.zeros((200, 200), np.uint8)
    labels[100:] = 1
    pixels = np.asarray(drawing.draw_label_map(image, ["_background_", "road"], labels))
    assert (pixels[:100] == 255).all() and (pixels[100:] != 255).any(axis=2).all()


def test_report_hook_plots_early_and_records_val_every(command, cli, monkeypatch):
    monkeypatch.setattr(report, "_FIRST_PLOT_SECONDS", 0)
    inject_at_step(monkeypatch, 1, lambda: Image.open("run/curves.png").close())
    cli(*command(DETECTOR, "--val-every", 3, "--cfg-options", "train_cfg.max_epochs=2"))
    rows = report.read_history(Path("run"))
    assert [row["step"] for row in rows if "val" in row] == [3, 6, 8] and rows[0]["lr"] > 0


def test_report_hook_history_is_independent_of_plot_interval(command, cli, monkeypatch):
    monkeypatch.setattr(report, "_MAX_HISTORY_ROWS", 2)
    monkeypatch.setattr(report, "_FIRST_PLOT_SECONDS", 0)
    monkeypatch.setattr(report, "_PLOT_INTERVAL_SECONDS", 0)
    inject_at_step(monkeypatch, 1, lambda: Image.open("run/curves.png").close())
    cli(*command(DETECTOR, "--max-iters", 4))
    assert [row["step"] for row in report.read_history(Path("run")) if "train" in row] == [2, 4]


def test_show_dir_draws_scored_objects_at_reported_threshold(detector, shapes, monkeypatch):
    from mmdet.datasets.transforms import PackDetInputs

    drawn_counts, draw_boxes, pack = [], drawing.draw_boxes, PackDetInputs.transform

    def count_boxes(image, classes, boxes):
        drawn_counts.append(len(boxes))
        return draw_boxes(image, classes, boxes)

    def pack_as_ignored(self, results):
        # As for VOC's difficult objects, which are scored but not trained on.
        results["gt_ignore_flags"][:] = True
        return pack(self, results)

    monkeypatch.setattr(drawing, "draw_boxes", count_boxes)
    monkeypatch.setattr(PackDetInputs, "transform", pack_as_ignored)
    options = {"test_dataloader.num_workers": 0}
    swin_dense.evaluate(
        detector.best, data=shapes, out="scores.json", show_dir="drawn", cfg_options=options
    )
    threshold = json.loads(Path("scores_report/threshold.json").read_text())["score"]
    scores = np.array(
        [row["score"] for row in json.loads(Path("scores_report/predictions.json").read_text())]
    )
    assert sum(drawn_counts[0:6:2]) == len(COCO(shapes / "instances_val.json").anns)
    assert sum(drawn_counts[1:6:2]) == (scores >= threshold).sum()
    assert (scores >= threshold).sum() != (scores >= drawing.DEFAULT_MIN_SCORE).sum()
