"""From a module to an ONNX graph."""

import warnings
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..ops.sizes import round_up
from ..utils.logging import suppress_logging
from .operators import ONNX_TRANSLATIONS

# No map of the traced shape has a side of 1, which would be taken for a constant.
_TRACED_SHAPE = (2, 277, 341)
OPSET = 18


class _AveragePool(nn.Module):
    """`nn.AdaptiveAvgPool2d` as matrix products, since ONNX's pooling needs a fixed size."""

    def __init__(self, bins: Any) -> None:
        super().__init__()
        self.bins = (bins, bins) if isinstance(bins, int) else tuple(bins)

    def forward(self, x: Tensor) -> Tensor:
        row_weights, column_weights = (
            self._compute_weights(x.shape[2 + axis], self.bins[axis]) for axis in (0, 1)
        )
        return row_weights @ x @ column_weights.T

    @staticmethod
    def _compute_weights(length: int, bins: int) -> Tensor:
        pixel, cell = torch.arange(length), torch.arange(bins)[:, None]
        inside = ((pixel + 1) * bins > cell * length) & (pixel * bins < (cell + 1) * length)
        return inside.float() / inside.float().sum(1, keepdim=True)


def to_onnx(
    module: nn.Module,
    band_count: int,
    input_name: str,
    output_names: list[str],
    min_side: int = 0,
    **scalars: Tensor,
) -> onnx.ModelProto:
    """Trace `module` with a dynamic batch, height and width. `scalars` are further inputs.

    Layers of `module` may be replaced with exportable equivalents. `min_side` is the least height
    and width that it accepts.
    """
    batch, *size = _TRACED_SHAPE
    extra = round_up(max(min_side - min(size), 0), 128)
    example = torch.randn(batch, band_count, *(side + extra for side in size))
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.AdaptiveAvgPool2d):
                setattr(parent, name, _AveragePool(child.output_size))
            elif type(child).__module__ == "mmseg.models.utils.wrappers" and not child.size:
                # Tracing would make its computed size a constant.
                options: Any = child.scale_factor, child.mode, child.align_corners
                setattr(parent, name, nn.Upsample(None, *options))
    try:
        with suppress_logging(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module,
                (example, *scalars.values()),
                input_names=[input_name, *scalars],
                output_names=output_names,
                dynamic_shapes=({0: "batch", 2: "height", 3: "width"}, *[None] * len(scalars)),
                custom_translation_table=ONNX_TRANSLATIONS,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise InputError(f"PyTorch cannot export this model with dynamic sizes: {cause}") from error
    assert program is not None
    graph = program.model_proto
    # This metadata has the paths of the user's source files.
    for item in (graph.graph, *graph.graph.node, *graph.graph.value_info):
        del item.metadata_props[:]
    if custom_domains := {node.domain for node in graph.graph.node} - {"", "ai.onnx"}:
        raise InputError(f"This model needs operators outside standard ONNX: {custom_domains}.")
    return graph


def freeze_input(graph: Any, name: str, value: float) -> None:
    """Replace the scalar input `name` with the constant `value`."""
    graph.graph.input.remove(next(item for item in graph.graph.input if item.name == name))
    graph.graph.initializer.append(
        onnx.helper.make_tensor(name, onnx.TensorProto.FLOAT, [], [value])
    )
