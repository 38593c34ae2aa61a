"""Generates predictions, and saves them as `predict --save-labels` does."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from swin_dense.labeling.dataset_writer import DatasetWriter
from swin_dense.results.prediction import Detection, Prediction
from swin_dense.results.writers import ImageWriter, OutputLabels
from swin_dense.structures.masks import Mask


def generate_mask(random, size):
    """Return a mask of smooth blobs or of noise, often with holes and separate parts."""
    noise = random.standard_normal(size)
    sigma = random.choice([0.3, 2, 5, 9])
    values = cv2.GaussianBlur(noise, (0, 0), sigma)
    return values >= np.quantile(values, random.uniform(0.2, 0.995))


def create_detection(classes, label, score, pixels=None, box=(0, 0, 0, 0)):
    mask = None if pixels is None else Mask.from_crop(pixels, pixels.shape)
    return Detection(classes[label], label, score, tuple(box), mask)


def create_prediction(random, name, classes, size=(40, 56), **fields):
    """Return a prediction for a new image of noise, which is saved as photos/`name`."""
    path = Path("photos", name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = random.integers(256, size=(*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return Prediction(pixels, classes, path=str(path), **fields)


def save_labels(predictions, format_name, output_directory="out", min_score=0.5):
    """Return the dataset's directory and the printed messages."""
    classes, messages = list(predictions[0].classes), []
    task_name = "detection" if predictions[0].labels is None else "segmentation"
    ids = list(range(1, len(classes) + 1))
    names = {
        Path(p.path): Path(p.path).relative_to(Path("photos").absolute()).with_suffix("").as_posix()
        for p in predictions
    }
    output_labels = OutputLabels(classes, ids, False, ids)
    Path(output_directory).mkdir(exist_ok=True)
    overlay_writer = ImageWriter(output_labels, Path(output_directory), names, min_score, 3)
    overlay_writer.write = lambda *_: None
    writer = DatasetWriter(overlay_writer, format_name, task_name, messages.append)
    with writer.open():
        for prediction in predictions:
            writer.write(Path(prediction.path), prediction)
    return writer.root, messages
