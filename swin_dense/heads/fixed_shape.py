"""The interface of a model whose step has fixed shapes and no synchronization."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backbones.backends.selector import select_head_operators
from ..ops.graphs import GraphCache
from ..ops.head_operators import HeadOperators
from ..ops.modes import is_eager_mode
from ..structures.batches import Field
from ..utils.logging import log_once


class Normalization(NamedTuple):
    """What a data preprocessor does to each image."""

    swaps_channels: bool
    mean: Tensor | None
    std: Tensor | None
    pad_value: float


class FixedShapeModel:
    """Comes before an OpenMMLab model among a class's bases.

    Attributes:
        graphs: if set, `predict` replays CUDA graphs.
    """

    graphs: GraphCache | None = None
    backbone: Any
    training: bool

    def iter_unsupported_settings(self, samples: Sequence[Any], training: bool) -> Iterator[str]:
        """Yield the names of the settings that need OpenMMLab's own code."""
        raise NotImplementedError

    def get_normalization(self) -> Normalization | None:
        """Return None if the data preprocessor does more than normalize and pad."""
        raise NotImplementedError

    def collect_fields(self, data: dict[str, Any]) -> dict[str, Field]:
        """Pad a batch from the training loader: `collect_images`, and then the targets."""
        raise NotImplementedError

    def compute_losses(self, images: Tensor, fields: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the losses for normalized `images` (B, C, H, W) and the unpacked `fields`."""
        raise NotImplementedError

    def is_capturable(self, like: Tensor) -> bool:
        """Return whether the operators for the device of `like` do not synchronize."""
        return like.is_cuda

    def is_supported(self, samples: Sequence[Any], training: bool) -> bool:
        """Return whether the fixed-shape code covers this model, and otherwise log why not."""
        if name := next(self.iter_unsupported_settings(samples, training), None):
            step = "trains" if training else "predicts"
            log_once(
                f"{type(self).__name__} {step} with OpenMMLab's own code and without CUDA graphs, "
                f"because the fast heads do not cover its {name}."
            )
        return name is None

    def select_operators(self, like: Tensor) -> HeadOperators:
        """Return the operators for the device of `like`. The backbone's `backend` applies."""
        return select_head_operators(like, getattr(self.backbone, "backend", "auto"))

    def normalize_images(self, fields: dict[str, Tensor]) -> Tensor:
        """Return what the data preprocessor makes of the images of `collect_images`."""
        swaps_channels, mean, std, pad_value = self.get_normalization()  # type: ignore[misc]
        images, sizes = fields["images"], fields["image_sizes"]
        images = images.flip(1) if swaps_channels and images.shape[1] == 3 else images
        images = images.float() if mean is None or std is None else (images - mean).div_(std)
        rows, columns = (torch.arange(side, device=sizes.device) for side in images.shape[2:])
        is_padding = (rows >= sizes[:, :1])[:, :, None] | (columns >= sizes[:, 1:])[:, None]
        return images.masked_fill(is_padding[:, None], pad_value)

    def run_inference(
        self, function: Callable[..., Sequence[Tensor]], *inputs: Tensor
    ) -> Sequence[Tensor]:
        """Return `function(*inputs)`, from a CUDA graph where that is possible."""
        is_plain = is_eager_mode() and not (self.training or torch.is_grad_enabled())
        if self.graphs is None or not (is_plain and self.is_capturable(inputs[0])):
            return function(*inputs)
        with torch.cuda.device_of(inputs[0]):
            return self.graphs.run(function, inputs, self)


def collect_images(images: Sequence[Tensor], size: Sequence[int]) -> dict[str, Field]:
    """Return "images" (B, C, *size), padded but not normalized, and "image_sizes" (B, 2)."""
    dtypes = {image.dtype for image in images}
    dtype = torch.uint8 if dtypes == {torch.uint8} else torch.float32
    return {
        "images": Field(images, (len(images[0]), *size), dtype),
        "image_sizes": Field([image.shape[1:] for image in images], (2,), torch.long),
    }


def enable_graphs(model: Any) -> None:
    """Make `model` predict by replaying CUDA graphs, if it is a `FixedShapeModel`."""
    if isinstance(model, FixedShapeModel) and model.graphs is None:
        model.graphs = GraphCache("Prediction")
