"""Opening a config by path or by name, and applying `--cfg-options`."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import Runner

from ..errors import InputError, format_suggestion
from ..models.backbones import PretrainedMixin
from .migration import migrate_config
from .overrides import PACKAGED_CONFIG_DIR, UserOverrides
from .registry import is_subtype

# The top-level keys that anything reads. The others are only variables of the file.
_RUNNER_KEYS = {
    *inspect.signature(Runner).parameters,
    *("custom_imports", "find_unused_parameters", "model_wrapper_cfg", "sync_bn", "compile"),
    *("activation_checkpointing", "efficient_conv_bn_eval", "tta_model", "tta_pipeline"),
    *("head_lr_mult", "amp", "gpu_workers", "cuda_graphs", "swin_dense_task"),
} - {"cfg"}


def list_packaged_configs() -> dict[str, Path]:
    """Return the path of each packaged config, by name."""
    return {path.stem: path for path in sorted(PACKAGED_CONFIG_DIR.glob("*.py"))}


def load_config(name: str, options: Mapping[str, Any]) -> Config:
    """Load the config file or packaged config `name`, and apply the `--cfg-options` `options`."""
    path, packaged = Path(name).expanduser(), list_packaged_configs()
    if not path.is_file():
        if name.removesuffix(".py") not in packaged:
            raise InputError(
                f"The config {name} is neither a file nor a packaged config. "
                + format_suggestion(path.stem, packaged)
            )
        path = packaged[name.removesuffix(".py")]
    try:
        config = Config.fromfile(path)
    except Exception as error:
        raise InputError(
            f"The config {path} does not load: {_format_build_error(error)}"
        ) from error
    apply_overrides(config, options)
    if "model" not in config or config.get("default_scope") is None:
        raise InputError(f"The config {path} needs both `model` and `default_scope`.")
    if config.model.get("pretrained") and config.model.get("backbone"):
        _drop_inherited_weights(config, UserOverrides.from_config(config, options))
    return config


def _drop_inherited_weights(config: Config, user_overrides: UserOverrides) -> None:
    """Keep the user's choice of `model.pretrained` and the backbone's own source of weights."""
    model, is_overridden = config.model, user_overrides.is_overridden
    sets_backbone_weights = is_overridden("model.backbone.init_cfg", "model.backbone.pretrained")
    if is_overridden("model.pretrained"):
        if not sets_backbone_weights:
            model.backbone.pop("init_cfg", None)
    elif sets_backbone_weights or (
        is_overridden("model.backbone.type")
        and is_subtype(config, model.backbone, MODELS, PretrainedMixin)
    ):
        model.pretrained = None


def apply_overrides(config: Config, options: Mapping[str, Any]) -> None:
    """Merge the dotted keys of `options` into `config`. Reject those that have no effect."""
    for key in options:
        if (top_level_key := key.split(".")[0]) not in _RUNNER_KEYS:
            raise InputError(
                f"--cfg-options {key} has no effect: nothing reads {top_level_key!r} after "
                f"the config file has run. For another dataset, use --data. "
                + format_suggestion(top_level_key, _RUNNER_KEYS)
            )
    try:
        config.merge_from_dict(dict(options))
    except (TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"--cfg-options does not fit {config.filename}: {_format_build_error(error)}"
        ) from error
    # Resuming a run repeats its --cfg-options, in the spelling of its release.
    migrate_config(config._cfg_dict)


def require_keys(config: Config, *keys: str) -> None:
    """Raise `InputError` if one of the top-level `keys` is missing or empty."""
    if missing := [key for key in keys if not config.get(key)]:
        raise InputError(f"{config.filename} needs {' and '.join(missing)}.")


def get_leaf_dataset(loader: Any) -> Any:
    """Return the config of the dataset that reads files, inside any wrappers."""
    dataset = loader["dataset"]
    while "dataset" in dataset or "datasets" in dataset:
        dataset = dataset["dataset"] if "dataset" in dataset else dataset["datasets"][0]
    return dataset


def get_dataloaders(config: Config) -> dict[str, Any]:
    """Return the loader configs that exist, under "train", "val" and "test"."""
    loaders = {name: config.get(f"{name}_dataloader") for name in ("train", "val", "test")}
    return {name: loader for name, loader in loaders.items() if loader}


def use_default_scope(config: Config) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which registries use the scope of `config`."""
    return DefaultScope.overwrite_default_scope(config.default_scope)


@contextlib.contextmanager
def translate_build_errors(config: Config) -> Iterator[None]:
    """Convert the errors that an invalid `config` causes in the block to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(
            f"{error.filename or error}, which {config.filename} reads, does not exist. Pass your "
            "dataset directory with --data DIR, or fetch a public one: swin-dense download --help."
        ) from error
    except (TypeError, KeyError, ValueError, AssertionError, ImportError) as error:
        if not _is_argument_error(error):
            raise
        raise InputError(
            f"{config.filename} cannot be built: {_format_build_error(error)} Correct the "
            "config or --cfg-options."
        ) from error


def _is_argument_error(error: Exception) -> bool:
    """Return whether a registry, a builder or a library's constructor raised `error`."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    is_library = module.startswith(
        ("mmengine.", "mmcv.", "mmdet.", "mmseg.", "swin_dense.", "torch.")
    )
    is_builder = function == "__init__" or function.startswith("build_")
    return module.startswith("mmengine.registry") or (is_library and is_builder)


def _format_build_error(error: Exception) -> str:
    text = " ".join(str(error).split()).split(" More details can be found")[0].rstrip(".")
    return f"{type(error).__name__}: {text}."
