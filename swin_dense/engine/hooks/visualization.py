"""Hooks that draw training batches and predictions."""

import copy
import itertools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from mmengine.dist import broadcast_object_list, get_rank, get_world_size
from mmengine.hooks import Hook

from ...datasets.image_io import ImageFormat
from ...results.prediction import Prediction
from ...tasks import ImageTask, Task
from ...visualization import drawing
from .best_metric import get_score_threshold

if TYPE_CHECKING:
    from ..runner.base import Runner
    from ..runner.train_runner import TrainRunner

_MAX_BATCH_IMAGES = 8
_NO_IMAGE = np.zeros((0, 0, 3), np.uint8)


class VisualizationHook(Hook):
    """Draws every scored image: the ground truth on the left, the prediction on the right.

    Detections are drawn after the last image, at the score threshold that the metric reports.
    """

    def __init__(self, output_dir: Path, task: Task, image_format: ImageFormat) -> None:
        self.task = task.require_image_task("--show-dir")
        self.output_dir, self.image_format = output_dir, image_format
        self.pending: list[tuple[int, str, Prediction, Prediction]] = []

    def _after_iter(
        self, runner: "Runner", batch_idx: int, outputs: Any, mode: str, **_: Any
    ) -> None:
        if mode == "train":
            return
        loop = getattr(runner, f"{mode}_loop")
        dataset, metrics = loop.dataloader.dataset, loop.evaluator.metrics
        classes = dataset.metainfo["classes"]
        for local_index, sample in enumerate(outputs, batch_idx * loop.dataloader.batch_size):
            # The sampler pads the dataset to a multiple of the world size.
            if (index := local_index * get_world_size() + get_rank()) < len(dataset):
                truth = self.task.get_ground_truth(_NO_IMAGE, classes, sample, metrics)
                prediction = self.task.to_prediction(_NO_IMAGE, classes, sample)
                if prediction.labels is None:
                    self.pending.append((index, sample.img_path, truth, prediction))
                else:
                    self._draw_pair(index, sample.img_path, truth, prediction)

    def _after_epoch(self, runner: "Runner", mode: str) -> None:
        if mode == "train":
            return
        thresholds = [get_score_threshold(getattr(runner, f"{mode}_evaluator"))]
        broadcast_object_list(thresholds)
        while self.pending:
            self._draw_pair(*self.pending.pop(), min_score=thresholds[0])

    def _draw_pair(
        self,
        index: int,
        path: str,
        truth: Prediction,
        prediction: Prediction,
        min_score: float | None = None,
    ) -> None:
        image = self.image_format.read_rgb(path)
        left = replace(truth, image=image).draw(scores=False)
        right = replace(prediction, image=image).draw(min_score)
        filename = drawing.make_image_filename(index, path)
        title = "Prediction" if min_score is None else f"Prediction, score ≥ {min_score:.3f}"
        panels = drawing.add_title(left, "Ground truth"), drawing.add_title(right, title)
        drawing.save_image(drawing.concat_images(*panels), self.output_dir / filename)


class FirstBatchHook(Hook):
    """Draws the first augmented batch with its labels, as `first_batch.jpg`."""

    def __init__(self, task: ImageTask, image_format: ImageFormat) -> None:
        self.task, self.image_format = task, image_format

    def before_train_iter(
        self, runner: "TrainRunner", data_batch: dict[str, Any], **_: Any
    ) -> None:
        if runner.iter or get_rank() or not (classes := runner.metadata.classes):
            return
        images, pairs = [], zip(data_batch["inputs"], data_batch["data_samples"], strict=True)
        for pixels, sample in itertools.islice(pairs, _MAX_BATCH_IMAGES):
            array = pixels.permute(1, 2, 0).clamp(0, 255).contiguous().numpy()
            # Drawing expands cropped masks, which would discard their `is_box` flags.
            sample = copy.deepcopy(sample)
            truth = self.task.to_prediction(self.image_format.to_rgb(array), classes, sample, "gt")
            images.append(truth.draw(scores=False))
        path = Path(runner.work_dir, "first_batch.jpg")
        drawing.save_image(drawing.make_image_grid(images), path)
