"""`--image-size`: scaling every size in a config's pipelines together."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine import Config

from ..errors import InputError
from ..ops.sizes import round_up
from ..utils.containers import iter_dicts
from .loading import get_dataloaders

_SIZE_KEYS = ("scale", "scales", "img_scale", "crop_size", "size", "stride", "max_size", "border")
# Other settings that seem to be in pixels, whose meaning only their transform knows.
_POSSIBLE_SIZE_KEY = re.compile(r"size|scale|shape|height|width|_len|padding")
_MIN_PIXEL_SIZE = 65


def scale_pipeline_sizes(
    config: Config, short: float, long: float, crops: Mapping[Any, tuple[int, int]] | None = None
) -> None:
    """Scale every size in the pipelines of `config`, in place.

    Args:
        short, long: the factors for the shorter and the longer side of a size.
        crops: exact replacements for some crop sizes.
    """
    sub_configs = iter_dicts(list(get_dataloaders(config).values()))
    pipelines = [item["pipeline"] for item in sub_configs if "pipeline" in item]
    model = [config.model.get(key) for key in ("data_preprocessor", "test_cfg")]
    transforms = iter_dicts([pipelines, config.get("tta_pipeline"), model])

    def scale_value(value: Any) -> Any:
        if is_size(value):
            # A square stays one, so that crops, mosaics, borders and padding still agree.
            factors = [long if abs(a) > abs(b) else short for a, b in (value, value[::-1])]
            return tuple(
                round(side * factor) or (side and 1)
                for side, factor in zip(value, factors, strict=True)
            )
        if isinstance(value, list | tuple):
            return [scale_value(item) for item in value]
        return max(1, round(value * short)) if type(value) is int else value

    for transform in {id(transform): transform for transform in transforms}.values():
        for key, value in transform.items():
            if key == "crop_size" and transform.get("crop_type") == "absolute_range":
                # The minimum and maximum side, which must stay in that order.
                transform[key] = tuple(sorted(scale_value(value)))
            elif key in _SIZE_KEYS:
                is_crop = key in ("crop_size", "size") and is_size(value)
                transform[key] = (crops or {}).get(is_crop and tuple(value)) or scale_value(value)
            elif (
                _POSSIBLE_SIZE_KEY.search(key)
                and "divisor" not in key
                and _get_max_int(value) >= _MIN_PIXEL_SIZE
            ):
                raise InputError(
                    f"--image-size cannot scale {transform.get('type')}'s {key}={value}. "
                    f"Omit it, and set the sizes in {config.filename}."
                )
        if transform.get("type") == "BatchFixedSizePad":
            # It follows the padding to a multiple, and would otherwise cut that off.
            transform["size"] = tuple(round_up(side, 32) for side in transform["size"])


def _get_max_int(value: Any) -> int:
    if isinstance(value, list | tuple):
        return max(map(_get_max_int, value), default=0)
    return abs(value) if type(value) is int else 0


def get_resize_scale(loader: Any) -> Any:
    """Return the first resize `scale` in the pipeline of `loader`, or None."""
    return next(
        (transform["scale"] for transform in iter_dicts(loader) if is_size(transform.get("scale"))),
        None,
    )


def is_size(value: Any) -> bool:
    """Return whether `value` is a pair of integers."""
    return (
        isinstance(value, Sequence) and len(value) == 2 and all(isinstance(n, int) for n in value)
    )
