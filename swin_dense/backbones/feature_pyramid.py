"""Any timm network, or a backbone of mmdet's, as a feature pyramid for images of any size."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..errors import InputError, format_suggestion
from ..ops.sizes import ceil_div, round_up

_DEFAULT_STRIDES = (4, 8, 16, 32)
# How timm's networks with position embeddings are configured for any input size.
_DYNAMIC_SIZE_OPTIONS = {"dynamic_img_size": True, "strict_img_size": False}


class FeaturePyramid(nn.Module):
    """Maps images (B, C, H, W) to one NCHW map of size ⌈H/s⌉ x ⌈W/s⌉ for each stride s.

    Each comes from the network's map of the nearest stride, resized bilinearly if that differs.
    A network of one stride, such as ViT, is sampled at evenly spaced depths.

    Args:
        network: a timm name, or the config of a backbone with outputs at strides 4 to 32.
        strides: of the output maps.
        norm_eval: keep batch norm statistics fixed in training, as mmdet's ResNet does.
        **options: are passed to the network.
    """

    def __init__(
        self,
        network: str | Mapping[str, Any],
        strides: Sequence[int] = _DEFAULT_STRIDES,
        in_channels: int = 3,
        norm_eval: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.out_strides, self.norm_eval = tuple(strides), norm_eval
        self.timm_name = network if isinstance(network, str) else None
        self.fixed_size: tuple[int, int] | None = None
        if isinstance(network, str):
            self.options = {"in_chans": in_channels, **options}
            self.network = self._build_timm_extractor()
            widths = self.network.feature_info.channels()
            self.native_strides = self.network.feature_info.reduction()
        else:
            self.network = MODELS.build({**network, "in_channels": in_channels, **options})
            self.native_strides = list(_DEFAULT_STRIDES)
            with torch.no_grad():
                maps = self.network(torch.zeros(2, in_channels, 32, 32))
            widths = [level.shape[1] for level in maps]
        self.level_indices = _select_levels(self.native_strides, self.out_strides)
        self.out_channels = tuple(widths[index] for index in self.level_indices)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules() if self.norm_eval else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        height, width = images.shape[2:]
        padded = self.fixed_size or [round_up(n, max(self.native_strides)) for n in (height, width)]
        if self.fixed_size and (height > padded[0] or width > padded[1]):
            raise InputError(
                f"timm's {self.timm_name} is built for one size, {padded[0]}x{padded[1]}, and got "
                f"{height}x{width}. Set the backbone's img_size to your largest input."
            )
        maps = self._run_network(F.pad(images, (0, padded[1] - width, 0, padded[0] - height)))
        outputs = []
        for index, stride in zip(self.level_indices, self.out_strides, strict=True):
            level = maps[index]
            if getattr(self.network, "output_fmt", None) == "NHWC":
                level = level.permute(0, 3, 1, 2)
            size = tuple(ceil_div(length, stride) for length in padded)
            if self.native_strides[index] != stride or level.shape[2:] != size:
                level = F.interpolate(level, size, mode="bilinear")
            level = level.narrow(2, 0, ceil_div(height, stride))
            outputs.append(level.narrow(3, 0, ceil_div(width, stride)))
        return tuple(outputs)

    def create_timm(self, tensors: Mapping[str, Tensor] | None = None, **extra: Any) -> Any:
        """Create the timm network. timm adapts `tensors` to its position grid and channels."""
        import timm

        assert self.timm_name is not None
        return timm.create_model(
            self.timm_name,
            pretrained=tensors is not None,
            pretrained_cfg_overlay=tensors and {"state_dict": dict(tensors)},  # type: ignore[arg-type]
            **self.options,
            **extra,
        )

    def _build_timm_extractor(self) -> Any:
        import timm

        assert self.timm_name is not None
        if not timm.is_model(self.timm_name):
            suggestion = format_suggestion(self.timm_name.split(".")[0], timm.list_models())
            hint = suggestion if suggestion.startswith("Did") else "See timm.list_models()."
            raise InputError(f"timm has no network named {self.timm_name!r}. {hint}")
        with torch.device("meta"):
            classifier = self.create_timm()
        accepted = {
            name for base in type(classifier).mro() for name in inspect.signature(base).parameters
        }
        size_options = {k: v for k, v in _DYNAMIC_SIZE_OPTIONS.items() if k in accepted}
        self.options = size_options | self.options
        self.is_pit = isinstance(classifier, timm.models.PoolingVisionTransformer)
        # PiT's default extractor would keep, and run, its classifier.
        self.extractor_options: dict[str, Any] = {"features_only": True} | (
            {"feature_cls": "getter"} if self.is_pit else {}
        )
        if classifier.pretrained_cfg.get("fixed_input_size") and not (size_options or self.is_pit):
            size = self.options.get("img_size", classifier.pretrained_cfg["input_size"][1:])
            self.fixed_size = (size, size) if isinstance(size, int) else tuple(size)
        try:
            with torch.device("meta"):
                available = self.create_timm(**self.extractor_options).feature_info.info
        except (RuntimeError, AttributeError) as error:
            raise InputError(f"timm's {self.timm_name} gives no feature maps: {error}") from None
        selected = _select_levels([level["reduction"] for level in available], self.out_strides)
        self.feature_indices = tuple(sorted(set(selected)))
        return self.create_timm(**self.extractor_options, out_indices=self.feature_indices)

    def _run_network(self, images: Tensor) -> list[Tensor]:
        if not (self.timm_name and self.is_pit):
            return self.network(images)
        # PiT's stem has no padding, and timm keeps its position embedding at one size.
        pit = self.network.model
        patch, stride = pit.patch_embed.conv.kernel_size[0], pit.patch_embed.conv.stride[0]
        grid = [length // stride for length in images.shape[2:]]
        margins = ((patch - stride) // 2, ceil_div(patch - stride, 2))
        resized = {"model.pos_embed": F.interpolate(pit.pos_embed, grid, mode="bicubic")}
        return torch.func.functional_call(self.network, resized, F.pad(images, margins * 2))


def _select_levels(available: Sequence[int], requested: Sequence[int]) -> list[int]:
    """Return, for each requested stride, the index of the map that supplies it."""
    if len(set(available)) == 1:
        return [
            ceil_div(len(available) * (n + 1), len(requested)) - 1 for n in range(len(requested))
        ]
    deepest_first = range(len(available) - 1, -1, -1)
    return [
        min(deepest_first, key=lambda n: max(available[n] / stride, stride / available[n]))
        for stride in requested
    ]
