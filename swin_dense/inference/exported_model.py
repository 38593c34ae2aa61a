"""Loading a file that `export` wrote, so that it predicts as its checkpoint does."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch
from mmengine import Config

from ..checkpoint.allowlist import check_config_allowed
from ..checkpoint.metadata import CheckpointMetadata
from ..config.loading import load_config
from ..config.options import PathLike
from ..datasets.image_io import ImageFormat
from ..errors import InputError
from ..results.writers import OutputLabels
from ..tasks import TASKS
from .trained_model import TrainedModel

EXPORT_FORMAT_VERSION = 1
# For each task, the scope of its transforms, and the one that packs the model's inputs.
_PACKING = {"detection": ("mmdet", "PackDetInputs"), "segmentation": ("mmseg", "PackSegInputs")}


def load_prediction_model(
    source: PathLike | TrainedModel, config_name: PathLike | None
) -> TrainedModel:
    """Load a checkpoint, or an ONNX file. For the latter, `config_name` only allows its steps."""
    if not (isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".onnx"):
        return TrainedModel.from_checkpoint(source, config_name)
    if not (path := Path(source).expanduser()).is_file():
        raise InputError(f"{source} is not a file.")
    if not importlib.util.find_spec("onnxruntime"):
        raise InputError(
            f'Running {path} needs onnxruntime: pip install ".[export]" on Python 3.14.'
        )
    from ..deploy.serving import ServedModel

    try:
        served = ServedModel(path.read_bytes(), str(path))
    except Exception as error:
        # ONNX Runtime's errors have no common base class.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is not a readable ONNX file: {cause}") from None
    version = served.metadata.get("format_version")
    if version != EXPORT_FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version={version!r:.20} in its metadata, and this release reads "
            f"{EXPORT_FORMAT_VERSION}. Write it with this release's `swin-dense export`."
        )
    if served.metadata.get("task") == "backbone":
        raise InputError(f"{path} has only a backbone. Export it without --backbone-only.")
    try:
        trained = _describe_model(served)
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"The metadata in {path} is damaged: {error!r:.200}") from None
    if config_name:
        # This imports the user's own transforms.
        load_config(os.fspath(config_name), {})
    else:
        check_config_allowed({**trained.config, "steps": trained.pipeline}, str(path))
    return trained


def check_exported_options(trained: TrainedModel, device: Any, amp: bool, tile: int | None) -> None:
    """Raise `InputError` for an argument of `Predictor` that an ONNX file cannot honor."""
    name, file_tile = trained.model.name, trained.metadata.flags["tile"]
    if amp or torch.device(device or "cpu").type != "cpu":
        raise InputError(
            f"{name} runs on the CPU in float32; got device={device!r} and amp={amp}. Predict "
            "with the checkpoint instead."
        )
    if trained.task.name == "segmentation" and tile not in (None, file_tile):
        raise InputError(
            f"{name} is a segmenter whose tile={file_tile} is part of its graph; got tile={tile}. "
            "Predict with the checkpoint instead."
        )


def _describe_model(served: Any) -> TrainedModel:
    """Convert every value of the metadata to its declared type, since the file is untrusted."""
    content, settings = served.metadata, served.metadata["preprocessing"]
    scope, packing_type = _PACKING[content["task"]]
    labels = OutputLabels(
        list(map(str, content["classes"])),
        list(map(int, content["label_values"])),
        bool(content["by_color"]),
        list(map(int, content["category_ids"])),
    )
    # JSON has no tuples, which the transforms require for sizes.
    steps: list[dict[str, Any]] = [
        {key: tuple(value) if isinstance(value, list) else value for key, value in step.items()}
        for step in settings["steps"]
    ]
    image_format = ImageFormat(settings["bands"], settings["value_ranges"])
    # Damaged statistics are reported here, and not for each image.
    served.normalize_images(torch.zeros(1, image_format.bands, 1, 1))
    metadata = CheckpointMetadata(
        classes=labels.classes,
        image_format=image_format,
        masks="mask_region" in content,
        flags={"tile": settings["tile"] and int(settings["tile"])},
        threshold=content["threshold"] and float(content["threshold"]),
    )
    steps.append({"type": packing_type})
    config, task = Config({"default_scope": scope}), TASKS[content["task"]]
    return TrainedModel(served, config, task, labels, image_format, steps, metadata)
