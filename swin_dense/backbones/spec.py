"""The architecture table, and the validated arguments of a backbone."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from ..errors import InputError, format_suggestion


def _define_arch(width: int, heads: int, depths: tuple[int, ...], **options: int) -> dict[str, Any]:
    num_heads = tuple(heads * 2**stage for stage in range(4))
    return dict(embed_dims=width, depths=depths, num_heads=num_heads, **options)


_ARCHITECTURES = {
    "tiny": _define_arch(96, 3, (2, 2, 6, 2)),
    "small": _define_arch(96, 3, (2, 2, 18, 2)),
    "base": _define_arch(128, 4, (2, 2, 18, 2)),
    "large": _define_arch(192, 6, (2, 2, 18, 2)),
}


@dataclass(frozen=True, kw_only=True)
class SwinSpec:
    """The arguments of a Swin backbone. Names and meanings are those of mmdet's Swin."""

    architectures: ClassVar[Mapping[str, Mapping[str, Any]]] = _ARCHITECTURES

    embed_dims: int
    depths: Sequence[int]
    num_heads: Sequence[int]
    out_indices: Sequence[int]
    window_size: int = 7
    in_channels: int = 3
    patch_size: int = 4
    strides: Sequence[int] | None = None
    mlp_ratio: float = 4
    qkv_bias: bool = True
    qk_scale: float | None = None
    patch_norm: bool = True
    drop_rate: float = 0.0
    attn_drop_rate: float = 0.0
    drop_path_rate: float = 0.1
    use_abs_pos_embed: bool = False
    pretrain_img_size: int | Sequence[int] = 224
    act_cfg: Mapping[str, Any] = field(default_factory=lambda: {"type": "GELU"})
    norm_cfg: Mapping[str, Any] = field(default_factory=lambda: {"type": "LN"})
    with_cp: bool = False
    frozen_stages: int = -1

    @classmethod
    def from_arch(cls, arch: str, options: Mapping[str, Any]) -> Self:
        """Return the spec of the architecture `arch`, overridden by `options`."""
        if not isinstance(arch, str) or arch not in cls.architectures:
            raise InputError(f"Unknown arch {arch!r}. Choose from: {', '.join(cls.architectures)}.")
        field_names = [item.name for item in fields(cls)]
        for name in options:
            if name not in field_names:
                hint = format_suggestion(
                    name, [*field_names, "arch", "backend", "pretrained", "init_cfg"]
                )
                raise InputError(
                    f"The backbone has no argument {name!r}. {hint} If it is inherited from a "
                    "base config, add _delete_=True to the backbone."
                )
        values = {**cls.architectures[arch], **options}
        count = len(values["depths"])
        if "num_heads" not in options:
            values["num_heads"] = values["num_heads"][:count]
        values.setdefault("out_indices", tuple(range(count)))
        return cls(**values)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(self.embed_dims * 2**stage for stage in range(len(self.depths)))

    @property
    def stage_strides(self) -> tuple[int, ...]:
        """The stride of the patch embedding, then of each patch merging."""
        count = len(self.depths)
        return tuple(self.strides or (self.patch_size, *[2] * count))[:count]

    @property
    def total_strides(self) -> tuple[int, ...]:
        """The stride of each stage's map, in image pixels."""
        return tuple(itertools.accumulate(self.stage_strides, operator.mul))

    def __post_init__(self) -> None:
        for name in ("embed_dims", "window_size", "in_channels", "patch_size"):
            self._require(name, _is_positive_int(getattr(self, name)), "a positive integer")
        for name in ("drop_rate", "attn_drop_rate", "drop_path_rate"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        count = len(self.depths)
        self._require(
            "depths", count and all(map(_is_positive_int, self.depths)), "positive numbers"
        )
        self._require(
            "num_heads",
            len(self.num_heads) >= count
            and all(
                _is_positive_int(heads) and width % heads == 0
                for width, heads in zip(self.widths, self.num_heads, strict=False)
            ),
            f"a divisor of each stage's width {self.widths}",
        )
        self._require(
            "out_indices",
            isinstance(self.out_indices, Sequence)
            and self.out_indices
            and set(self.out_indices) <= set(range(count)),
            f"a list of stages from 0 to {count - 1}",
        )
        self._require("frozen_stages", -1 <= self.frozen_stages <= count, f"-1 to {count}")
        self._require(
            "strides",
            self.strides is None
            or (
                isinstance(self.strides, Sequence)
                and len(self.strides) >= count
                and all(map(_is_positive_int, self.strides))
                and self.strides[0] == self.patch_size
            ),
            f"a positive integer for each of its {count} stages, the first equal to "
            f"patch_size={self.patch_size}",
        )
        self._require(
            "norm_cfg",
            self.norm_cfg.get("type") == "LN"
            and set(self.norm_cfg) <= {"type", "eps", "requires_grad", "_scope_"},
            "type='LN', with eps and requires_grad optional",
        )

    def _require(self, name: str, is_valid: object, expected: str) -> None:
        if not is_valid:
            raise InputError(
                f"The backbone got {name}={getattr(self, name)!r}; it expects {expected}."
            )


@dataclass(frozen=True, kw_only=True)
class SwinV2Spec(SwinSpec):
    """SwinV2's additional arguments.

    Attributes:
        pretrained_window_sizes: each stage's window in pretraining, where 0 means `window_size`.
            None takes them from the weights that are loaded.
        extra_norm_every: adds a main-branch norm after every n-th block of a stage (H and G).
    """

    architectures: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **_ARCHITECTURES,
        "large": {**_ARCHITECTURES["large"], "window_size": 12},
        "huge": _define_arch(352, 8, (2, 2, 18, 2), extra_norm_every=6),
        "giant": _define_arch(512, 16, (2, 2, 42, 4), extra_norm_every=6),
    }

    window_size: int = 8
    pretrained_window_sizes: Sequence[int] | None = None
    extra_norm_every: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("qk_scale", self.qk_scale is None, "None: SwinV2 learns its scale")
        self._require("window_size", self.window_size > 1, "at least 2")
        windows = self.pretrained_window_sizes
        self._require(
            "pretrained_window_sizes",
            windows is None
            or (
                isinstance(windows, Sequence)
                and len(windows) >= len(self.depths)
                and all(window == 0 or window > 1 for window in windows)
            ),
            f"a window for each of its {len(self.depths)} stages, each 0 or at least 2",
        )


def _is_positive_int(value: object) -> bool:
    return isinstance(value, int) and value > 0
