"""mmengine's checkpoint loading, as used by `init_detector`, `init_model` and its own runner."""

import functools
import pickle
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .patching import run_after_import, wrap_attribute

_MODULE = "mmengine.runner.checkpoint"


def apply_patch() -> None:
    run_after_import(_MODULE, _patch_local_loader)
    run_after_import(_MODULE, _patch_url_loader)
    wrap_attribute(_MODULE, "load_state_dict", _make_backbone_loading_strict)


def _patch_local_loader(module: ModuleType) -> None:
    """Safe loading refuses mmengine's pickled log history, and in torch 2.16 the legacy format."""

    upstream = module.load_from_local

    def load_from_local(filename: str, map_location: Any = None) -> Any:
        from ..weights.legacy_format import is_legacy_checkpoint, load_legacy_checkpoint
        from ..weights.sources import allow_training_state

        with allow_training_state():
            # torch.load comes first, so that TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD still applies.
            try:
                return upstream(filename, map_location)
            except pickle.UnpicklingError:
                if not is_legacy_checkpoint(path := Path(filename).expanduser()):
                    raise
            return load_legacy_checkpoint(path, map_location)

    module.CheckpointLoader.register_scheme(prefixes="", loader=load_from_local, force=True)


def _load_url(
    url: str, model_dir: str | None = None, map_location: Any = None, progress: bool = True
) -> Any:
    """Replace torch.hub's loader, which unpickles any object and never revalidates its cache."""
    from ..utils import download
    from ..weights.sources import download_checkpoint, read_checkpoint_file

    try:
        path = download_checkpoint(url, needs_state_dict=False)
    except download.UrlUnavailableError:
        # Offline machines are commonly provisioned by copying files into torch.hub's cache.
        directory = model_dir or Path(torch.hub.get_dir(), "checkpoints")
        path = Path(directory, download.get_url_file_name(url))
        # A file name does not identify a URL with a query.
        if "?" in url or not path.is_file():
            raise
        download.warn_unverified_copy(url, path)
    return read_checkpoint_file(path, map_location, download.redact_url(url))


def _patch_url_loader(module: Any) -> None:
    """Every remote scheme (https://, open-mmlab://, torchvision://, mmcls://) calls `load_url`."""
    print_log = module.print_log

    def print_redacted_log(message: Any, *args: Any, **kwargs: Any) -> None:
        from ..utils.download import redact_url

        print_log(redact_url(str(message)), *args, **kwargs)

    module.load_url, module.print_log = _load_url, print_redacted_log


def _make_backbone_loading_strict(load_state_dict: Callable[..., None]) -> Callable[..., None]:
    """mmengine only warns about mismatched keys, which would leave a Swin backbone random."""

    @functools.wraps(load_state_dict)
    def load(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        from mmengine.logging import print_log
        from mmengine.model import BaseTTAModel, is_model_wrapper

        from ..backbones.swin import Swin
        from ..weights.load import Checkpoint, LoadReport, adapt_model_weights

        model = module
        while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
            model = model.get_submodule("module")
        if any(isinstance(child, Swin) for child in model.modules()):
            checkpoint = Checkpoint("the checkpoint", state_dict)
            report = LoadReport("the checkpoint's backbone")
            adapted: Any = OrderedDict(adapt_model_weights(model, checkpoint, report))
            adapted._metadata = getattr(state_dict, "_metadata", {})
            state_dict = adapted
            print_log(str(report), logger="current")
        load_state_dict(module, state_dict, *args, **kwargs)

    return load
