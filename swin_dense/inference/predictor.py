"""`Predictor`: from images and videos to `Prediction` objects."""

import collections
import contextlib
import functools
import itertools
import os
import traceback
import warnings
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import cv2
import numpy as np
import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.logging import print_log
from PIL import Image, ImageOps

from ..config.loading import use_default_scope
from ..config.options import PathLike
from ..datasets.image_io import check_image_size
from ..errors import InputError, format_truncated_list
from ..heads.fixed_shape import enable_graphs
from ..ops.graphs import call_releasing_graphs
from ..results.prediction import Prediction
from ..tiling import TileGrid, remove_resize_transforms
from ..utils.background import prefetch_items
from ..utils.devices import get_half_dtype, resolve_device
from ..visualization.drawing import DEFAULT_MIN_SCORE
from .exported_model import check_exported_options, load_prediction_model
from .inputs import find_inputs, is_image, is_video, to_input_error
from .trained_model import TrainedModel

if TYPE_CHECKING:
    from .video import VideoFrame, VideoReader

ImageSource = PathLike | Image.Image | np.ndarray
# The RGB image (H, W, 3) to draw on, and the output of the test pipeline.
PreparedImage = tuple[np.ndarray, dict[str, Any]]
_GPU_BATCH_SIZE = 4
_LOGGED_DOWNSCALE_FACTOR = 3


class BatchError(InputError):
    """Some images of a list failed.

    Attributes:
        results: for each image in order, its `Prediction` or its `InputError`.
    """

    results: list[Prediction | InputError]


class Predictor:
    """A trained detector or segmenter. Call it with one image, a list of them, or a directory.

    An image is a path, a PIL image, or an array (H, W) or (H, W, bands) in RGB order. In a
    directory, each file that is not predicted is reported with a warning. In a list, a failure
    raises `BatchError` after the other images have been predicted.

    Args:
        checkpoint: a checkpoint, or an `.onnx` file from `export`.
        config: for a checkpoint of another tool, or a model with user-defined modules.
        tile: predict at the image's native scale, in overlapping squares of this size. The default
            is the value in training.
        min_score: omit objects that score lower. By default all are returned, and drawn from the
            score that had the best F1 in validation.
        batch_size: default 4 on a GPU, and 1 on a CPU. Only images of one shape share a batch.
        amp: use mixed precision.
        cuda_graphs: on a GPU, replay a graph for each input shape that recurs.
    """

    def __init__(
        self,
        checkpoint: PathLike | TrainedModel,
        config: PathLike | None = None,
        *,
        device: str | torch.device | None = None,
        tile: int | None = None,
        batch_size: int | None = None,
        amp: bool = False,
        min_score: float | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        self.device, self.amp, self.min_score = resolve_device(device), amp, min_score or 0
        if not 0 <= self.min_score <= 1:
            raise InputError(f"min_score must be from 0 to 1, not {min_score}.")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}.")
        self.trained = trained = load_prediction_model(checkpoint, config)
        if trained.is_exported:
            check_exported_options(trained, device, amp, tile)
            self.device = torch.device("cpu")
        tile = trained.metadata.flags["tile"] if tile is None else tile
        grid = None if tile is None else TileGrid(tile)
        self.task = trained.task.require_image_task("Predictor")
        self.classes = trained.output_labels.classes
        self.model: Any = trained.model if trained.is_exported else trained.model.to(self.device)
        if cuda_graphs:
            enable_graphs(self.model)
        is_batched = self.device.type != "cpu" and not grid
        self.batch_size = batch_size or (_GPU_BATCH_SIZE if is_batched else 1)
        default_threshold = trained.metadata.threshold or DEFAULT_MIN_SCORE
        self.draw_threshold = default_threshold if min_score is None else min_score
        self._has_logged_downscale = False
        steps = remove_resize_transforms(trained.pipeline) if grid else trained.pipeline
        with use_default_scope(trained.config):
            self.pipeline = Compose(steps)
        if grid:
            self.model.test_step = self.task.make_tiled_step(self.model, grid)

    @overload
    def __call__(self, images: ImageSource) -> Prediction: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: Iterable[ImageSource]) -> list[Prediction]: ...

    def __call__(self, images: Any) -> Any:
        if isinstance(images, str | os.PathLike) and os.path.isdir(os.path.expanduser(images)):
            return self._predict_directory(Path(images))
        is_single = isinstance(images, str | bytes | np.ndarray | torch.Tensor)
        if is_single or not isinstance(images, Iterable):
            if isinstance(result := self._predict_all([images])[0], InputError):
                raise result
            return result
        results = self._predict_all(images)
        messages = [f"[{i}] {r}" for i, r in enumerate(results) if isinstance(r, InputError)]
        if messages:
            error = BatchError(
                f"{len(messages)} of {len(results)} images failed, and this error's `results` has "
                f"the others: {format_truncated_list(messages)}"
            )
            error.results = results
            raise error
        return results

    def predict_video(self, path: PathLike) -> Iterator[Prediction]:
        """Yield the prediction of each frame. Then raise `InputError` if any frame was lost."""
        from .video import VideoReader

        with (
            contextlib.closing(VideoReader(Path(path).expanduser())) as reader,
            contextlib.closing(self.predict_frames(reader)) as results,
        ):
            yield from (prediction for _, prediction in results)
        reader.raise_errors()

    def predict_frames(self, reader: "VideoReader") -> Generator[tuple["VideoFrame", Prediction]]:
        """Yield each frame of `reader` with its prediction.

        A thread reads ahead, so close this generator before `reader`.
        """
        path = str(reader.path)
        pending_frames: collections.deque[VideoFrame] = collections.deque()

        def iter_prepared_frames() -> Iterator[PreparedImage]:
            for frame in reader:
                pending_frames.append(frame)
                yield self.prepare(frame.pixels, path)

        prefetched = prefetch_items(iter_prepared_frames(), self.batch_size)
        with contextlib.closing(prefetched):
            for result in self.run(prefetched):
                if isinstance(result, Exception):
                    raise to_input_error(path, result)
                frame = pending_frames.popleft()
                seconds = float(frame.timestamp)
                yield frame, replace(result, path=path, frame=frame.number, seconds=seconds)

    def prepare(self, image: ImageSource, name: str = "The image") -> PreparedImage:
        """Read and resize `image` as in training. Errors use `name` unless `image` is a path."""
        path = os.path.expanduser(image) if isinstance(image, str | os.PathLike) else None
        if path is not None and is_video(Path(path)):
            raise InputError(f"{path} is a video, not an image. Use Predictor.predict_video.")
        image_format = self.trained.image_format
        pixels = self._convert_image(image, name) if path is None else image_format.read(path)
        height, width = shape = pixels.shape[:2]
        metainfo = {"img_id": 0, "img_path": "", "scale_factor": (1.0, 1.0)}
        try:
            item = self.pipeline(
                {"img": pixels, "img_shape": shape, "ori_shape": shape, **metainfo}
            )
        except cv2.error:
            raise InputError(
                f"{path or name} is {width}x{height}, which cannot be resized to the model's input."
            ) from None
        is_downscaled = height > _LOGGED_DOWNSCALE_FACTOR * item["inputs"].shape[1]
        if is_downscaled and not self._has_logged_downscale:
            self._has_logged_downscale = True
            print_log(
                f"An image of {width}x{height} is downscaled to the model's input size, as in "
                "training. If the model was trained on crops of such images, add --tile 1024.",
                logger="current",
            )
        item["data_samples"].set_metainfo({"source": path})
        return image_format.to_rgb(pixels), item

    def run(self, prepared: Iterable[PreparedImage]) -> Iterator[Prediction | Exception]:
        """Yield each image's prediction, or the exception that the model raised for it."""
        # Padding to a common shape would change the results.
        for _, group in itertools.groupby(prepared, key=lambda pair: pair[1]["inputs"].shape):
            for batch in itertools.batched(group, self.batch_size):
                yield from self._predict_batch(batch)

    def _predict_batch(self, batch: tuple[PreparedImage, ...]) -> list[Prediction | Exception]:
        images, items = zip(*batch, strict=True)
        autocast = torch.autocast(self.device.type, get_half_dtype(self.device), enabled=self.amp)
        try:
            with torch.no_grad(), autocast, use_default_scope(self.trained.config):
                step = functools.partial(self.model.test_step, pseudo_collate(items))
                samples = call_releasing_graphs(step)
            return list(map(self._to_prediction, images, samples))
        except Exception as error:
            if len(batch) == 1:
                # The traceback's frames would keep the device's memory allocated.
                traceback.clear_frames(error.__traceback__)
                return [error]
        return [result for pair in batch for result in self._predict_batch((pair,))]

    def _to_prediction(self, image: np.ndarray, sample: Any) -> Prediction:
        result = self.task.to_prediction(image, self.classes, sample)
        objects = [detection for detection in result.objects if detection.score >= self.min_score]
        return replace(result, objects=objects, min_score=self.draw_threshold, path=sample.source)

    def _predict_all(self, images: Iterable[Any]) -> list[Prediction | InputError]:
        results: dict[int, Prediction | InputError] = {}
        pending: collections.deque[tuple[int, object]] = collections.deque()

        def iter_prepared_images() -> Iterator[PreparedImage]:
            for index, image in enumerate(images):
                name = image if isinstance(image, str | os.PathLike) else "The image"
                try:
                    prepared = self.prepare(image)
                except Exception as error:
                    results[index] = to_input_error(name, error)
                else:
                    pending.append((index, name))
                    yield prepared

        for result in self.run(iter_prepared_images()):
            index, name = pending.popleft()
            if isinstance(result, Exception):
                result = to_input_error(name, result)
            results[index] = result
        return [results[index] for index in range(len(results))]

    def _predict_directory(self, directory: Path) -> list[Prediction]:
        inputs = find_inputs([directory], is_image)
        results = self._predict_all(inputs.paths)
        messages = [str(result) for result in results if isinstance(result, InputError)]
        if len(messages) == len(results):
            raise InputError(f"No image can be predicted: {format_truncated_list(messages)}")
        messages += map(str, inputs.errors.values())
        for path in inputs.unsupported:
            cause = "is a video: use predict_video" if is_video(path) else "has an unsupported type"
            messages.append(f"{path} {cause}.")
        if messages:
            warnings.warn("\n".join(["These files are not predicted:", *messages]), stacklevel=3)
        return [result for result in results if isinstance(result, Prediction)]

    def _convert_image(self, image: Any, name: str) -> np.ndarray:
        if isinstance(image, Image.Image):
            check_image_size(name, image.height, image.width)
            image = ImageOps.exif_transpose(image)
            is_supported_mode = image.mode in ("L", "RGB", "RGBA", "F") or image.mode[0] == "I"
            image = np.asarray(image if is_supported_mode else image.convert("RGB"))
        if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or not image.size:
            raise InputError(
                "An image is a path, a PIL image, or an array (H, W) or (H, W, bands); got "
                f"{type(image).__name__} {getattr(image, 'shape', '')}."
            )
        check_image_size(name, *image.shape[:2])
        return self.trained.image_format.convert(np.atleast_3d(image), name)
