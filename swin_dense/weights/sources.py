"""Resolving a path, URL or hub id to tensors, without running code from the file."""

import argparse
import contextlib
import errno
import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from mmengine.logging import HistoryBuffer
from mmengine.optim import OneCycleParamScheduler
from torch import Tensor

from ..errors import InputError, format_suggestion
from ..utils.download import compute_checksum, download_to_cache, redact_url
from ..utils.files import DISK_FULL_ERRNOS
from .legacy_format import is_legacy_checkpoint, load_legacy_checkpoint
from .model_zoo import PUBLISHED_MODELS

WeightsSource = str | os.PathLike[str] | Mapping[str, Any]

_MAX_POLL_SECONDS = 2**31 // 1000
HUB_FILES = ("model.safetensors", "pytorch_model.bin")
_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors", ".pkl", ".tar")
_OFFLINE_HINT = (
    "Without a network, download the file elsewhere and give its path (train: --pretrained FILE; "
    "Python: pretrained=FILE), or train from scratch (--pretrained none; pretrained=None)."
)


def resolve_weights_file(source: str | os.PathLike[str]) -> Path:
    """Return the local file for a path, URL, hub id or published model name."""
    text = os.fspath(source)
    if text.lower().startswith(("http://", "https://")):
        return download_checkpoint(text)
    if text.startswith("torchvision://"):
        return download_checkpoint(_get_torchvision_url(text), is_immutable=True)
    path = Path(text).expanduser()
    if path.is_file():
        return path
    if model := PUBLISHED_MODELS.get(text):
        return download_checkpoint(model.url, model.sha256, is_immutable=True)
    if path.is_dir():
        for name in HUB_FILES:
            if (path / name).is_file():
                return path / name
        raise InputError(
            f"{text} is a directory without {' or '.join(HUB_FILES)}. Give the checkpoint file."
        )
    repository = re.fullmatch(r"(?:hf://|hf-hub:)?(\w[\w.-]*/[\w.-]+)", text)
    if repository and not text.endswith(_FILE_SUFFIXES):
        return _download_from_hub(repository[1])
    if re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+)+", text):
        raise InputError(
            f"The checkpoint {text} does not exist, and no published model has that name. "
            + format_suggestion(text, PUBLISHED_MODELS)
        )
    raise InputError(
        f"The checkpoint {redact_url(text)} does not exist. Give a file, an http(s) URL, or a hub "
        "id such as timm/swin_tiny_patch4_window7_224.ms_in1k."
    )


def read_checkpoint_file(path: Path, map_location: Any = "cpu", name: str | None = None) -> Any:
    """Return the content of a checkpoint. Pickled objects outside an allow-list are rejected.

    Args:
        map_location: as in `torch.load`.
        name: replaces `path` in error messages.
    """
    name = name or str(path)
    try:
        if _is_safetensors(path):
            return safetensors.torch.load_file(path)
        with allow_training_state():
            if is_legacy_checkpoint(path):
                return load_legacy_checkpoint(path, map_location)
            return torch.load(os.fspath(path), map_location=map_location, weights_only=True)
    except Exception as error:
        if isinstance(error, PermissionError):
            raise InputError(f"{name} cannot be opened: {error.strerror}.") from None
        if Path(path).suffix.lower() == ".onnx":
            raise InputError(
                f"{name} is an ONNX file, which only predict runs. Give its checkpoint."
            ) from None
        rejected_global = re.search(r"[Uu]nsupported (?:global: )?GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and rejected_global:
            raise InputError(
                f"{name} contains a pickled {rejected_global[1]}, and loading that could run "
                "code. If you trust the file, open it with torch.load(weights_only=False) and "
                "save only its state dict."
            ) from None
        raise InputError(
            f"{name} is not a readable checkpoint: it is damaged, truncated or in another "
            f"format ({type(error).__name__}). Download or copy it again."
        ) from error


def allow_training_state() -> contextlib.AbstractContextManager[None]:
    """Return a context in which safe loading accepts the training state saved with tensors."""
    # The context removes its entries on exit, so it must exclude those that the user added.
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals(
        [g for g in _list_allowed_globals() if g not in allowed]
    )


def extract_state_dict(content: Any, name: str) -> dict[str, Tensor]:
    """Return the state dict in a checkpoint, without the key prefixes of DDP and torch.compile."""
    for wrapper in ("state_dict", "model", "module"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    items = content.items() if isinstance(content, Mapping) else ()
    tensors = {
        re.sub(r"^(module\.)+|_orig_mod\.", "", str(key)): value
        for key, value in items
        if isinstance(value, Tensor)
    }
    if not tensors:
        raise InputError(
            f"{name} contains no weights. Expected a state dict, alone or under the key "
            "'state_dict' or 'model'."
        )
    return tensors


def download_checkpoint(
    url: str, sha256: str = "", is_immutable: bool = False, needs_state_dict: bool = True
) -> Path:
    """Return the cached copy of `url`. Only a file that loads safely enters the cache.

    Args:
        sha256: the expected digest, if it is known.
        is_immutable: the content of `url` never changes, so a cached copy needs no request.
        needs_state_dict: also reject a file for which `extract_state_dict` fails.
    """
    name = redact_url(url)

    def validate(file: Path) -> None:
        if sha256 and (actual := compute_checksum(file, "sha256")) != sha256:
            raise InputError(f"{name} has SHA-256 {actual}, expected {sha256}. {_OFFLINE_HINT}")
        with file.open("rb") as stream:
            if re.match(rb"\s*(<[!?h]|$)", stream.read(64), re.I):
                raise InputError(
                    f"{name} returned a web page or nothing, not a checkpoint. {_OFFLINE_HINT}"
                )
        content = read_checkpoint_file(file, name=name)
        if needs_state_dict:
            extract_state_dict(content, name)

    cache_dir = Path(torch.hub.get_dir(), "checkpoints")
    return download_to_cache(url, cache_dir, validate, _OFFLINE_HINT, is_immutable)


def _is_safetensors(path: Path) -> bool:
    """Check for a JSON header after its 8-byte length. A URL need not have a file suffix."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _download_from_hub(repository: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    # httpcore2 2.19 overflows on a longer timeout, which users set to mean none.
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_POLL_SECONDS))
    failures = []
    for name in HUB_FILES:
        try:
            path = Path(hf_hub_download(repository, name))
        except Exception as error:
            if getattr(error, "errno", None) in (*DISK_FULL_ERRNOS, errno.EACCES, errno.EPERM):
                raise
            failures.append(type(error).__name__)
            continue
        # config.json has the class names and SwinV2's pretrained window sizes.
        with contextlib.suppress(Exception):
            hf_hub_download(repository, "config.json")
        return path
    raise InputError(
        f"{repository} is not a local file, and the Hugging Face hub did not deliver it "
        f"({failures[0]}). Check the name. {_OFFLINE_HINT}"
    )


def _get_torchvision_url(source: str) -> str:
    from torchvision.models import get_model_weights

    try:
        return get_model_weights(source.removeprefix("torchvision://"))["IMAGENET1K_V1"].url
    except (ValueError, KeyError):
        raise InputError(f"torchvision has no ImageNet weights for {source}.") from None


def _get_allowed_method(owner: Any, name: str) -> Any:
    """Replace `getattr`, which pickle uses for the few methods that mmengine saves."""
    if (owner is HistoryBuffer and name in ("min", "max", "mean", "current")) or (
        owner is OneCycleParamScheduler and name in ("_annealing_cos", "_annealing_linear")
    ):
        return getattr(owner, name)
    raise pickle.UnpicklingError("Unsupported global: GLOBAL builtins.getattr")


def _list_allowed_globals() -> list[Any]:
    """Return the globals that mmengine and the official training scripts pickle."""
    array_constructors = {
        "_reconstruct": np.zeros(0).__reduce__()[0],
        "scalar": np.float64(0).__reduce__()[0],
    }
    return [
        HistoryBuffer,
        OneCycleParamScheduler,
        argparse.Namespace,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
        *[
            (constructor, f"numpy.{core}.multiarray.{name}")
            for name, constructor in array_constructors.items()
            for core in ("core", "_core")
        ],
        (_get_allowed_method, "builtins.getattr"),
        (OrderedDict, "yacs.config.CfgNode"),
        (OrderedDict, "mmengine.config.config.ConfigDict"),
    ]
