"""What is needed to repeat a benchmark: the command, versions, hardware and a data digest."""

import dataclasses
import hashlib
import json
import platform
import shlex
from pathlib import Path
from typing import Any

import cv2
import mmcv
import mmdet
import mmengine
import mmseg
import numpy
import timm
import torch
import torchvision

from .. import __version__
from ..config.options import BenchmarkOptions, format_option_name
from ..datasets.index import DatasetIndex
from ..utils.containers import to_builtin_types
from ..utils.devices import get_cpu_count, resolve_device
from ..utils.download import compute_checksum, redact_url
from .measurement import get_device_name

_LIBRARIES = (torch, torchvision, mmengine, mmcv, mmdet, mmseg, timm, numpy, cv2)


def format_command(options: BenchmarkOptions) -> str:
    """Return the shell command for `options`, without the credentials in any URL."""
    words = ["swin-dense", "benchmark", *options.configs]
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if not (field.kw_only and value) or value == field.default:
            continue
        words.append(format_option_name(field.name))
        if isinstance(value, dict):
            words += [f"{k}={v if isinstance(v, str) else repr(v)}" for k, v in value.items()]
        elif value is not True:
            words += map(str, value if isinstance(value, list) else [value])
    return shlex.join(map(redact_url, words))


def describe_environment() -> dict[str, Any]:
    """Return the versions and the hardware of this process."""
    device = resolve_device()
    versions = {"swin_dense": __version__, "python": platform.python_version()}
    versions |= {library.__name__: str(library.__version__) for library in _LIBRARIES}
    if device.type == "cuda":
        versions["cuda"] = str(torch.version.cuda or torch.version.hip)
        versions["cudnn"] = str(torch.backends.cudnn.version())
    hardware = {
        "device": get_device_name(device),
        "cpu": get_device_name(torch.device("cpu")),
        "cpu_count": get_cpu_count(),
        "platform": platform.platform(),
    }
    return {"versions": versions, "hardware": hardware}


def describe_dataset(index: DatasetIndex) -> dict[str, Any]:
    """Return the split sizes, and a SHA-256 of the pixels and labels that ignores their paths."""
    classes = index.classes, sorted(index.value_to_class.items()), *sorted(index.stuff_classes)
    digest = hashlib.sha256(repr(classes).encode())
    for split, samples in sorted(index.splits.items()):
        for sample in samples:
            objects = [
                (item.name, item.box, item.area, item.crowd, item.ignored, item.mask)
                for item in sample.polygons or sample.instances
            ]
            has_label_map = index.unit != "instances" and sample.labels and sample.polygons is None
            label_map = compute_checksum(Path(sample.labels), "sha256") if has_label_map else None
            content = [split, sample.fingerprint, objects, label_map]
            digest.update(json.dumps(content, default=_encode_array).encode())
    return {
        "path": str(index.root),
        "sha256": digest.hexdigest(),
        "classes": index.classes,
        "images": {split: len(samples) for split, samples in index.splits.items()},
    }


def _encode_array(value: Any) -> Any:
    return value.hex() if isinstance(value, bytes) else to_builtin_types(value)
