"""Multi-scale deformable attention, for DINO and Mask2Former."""

from typing import Any, ClassVar

from mmcv import ops
from mmdet.models import layers
from torch import Tensor

from ...ops.cpu.convolution import is_cpu_optimized
from ...ops.deformable_attention import DeformableAttention
from ...ops.modes import to_channels_last
from ..layers import CpuOptimizedMixin


class MultiScaleDeformableAttention(ops.MultiScaleDeformableAttention):
    """On a CPU, upstream samples each channel separately and stores every sample."""

    def forward(
        self, query: Tensor, key: Any = None, value: Any = None, identity: Any = None, **kwargs: Any
    ) -> Tensor:
        if not (self.batch_first and is_cpu_optimized(query, self.value_proj.weight)):
            return super().forward(query, key, value, identity, **kwargs)
        sizes = kwargs["spatial_shapes"].tolist()
        return self.compute_output(query, value, identity, sizes, kwargs)

    def compute_output(
        self, query: Tensor, value: Any, identity: Any, sizes: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        """As `forward`. `sizes` has the (height, width) of each level."""
        value = self.value_proj(query if value is None else value)
        if (padding := kwargs.get("key_padding_mask")) is not None:
            value = value.masked_fill(padding[..., None], 0)
        positioned_query = query if kwargs.get("query_pos") is None else query + kwargs["query_pos"]
        shape = *query.shape[:2], self.num_heads, self.num_levels, self.num_points
        weights = (
            self.attention_weights(positioned_query).view(*shape[:3], -1).softmax(-1).view(shape)
        )
        offsets = self.sampling_offsets(positioned_query).view(*shape, 2)
        shapes, anchors = kwargs["spatial_shapes"], kwargs["reference_points"][:, :, None, :, None]
        # An offset counts in pixels from a point, and in a box's own size from a box.
        if anchors.shape[-1] == 2:
            locations = anchors + offsets / shapes.flip(1)[:, None]
        else:
            locations = anchors[..., :2] + offsets * (anchors[..., 2:] / (2 * self.num_points))
        value = value.unflatten(2, (self.num_heads, -1))
        output = self.sample_values(value, sizes, locations, weights)
        return self.dropout(self.output_proj(output)) + (query if identity is None else identity)

    @staticmethod
    def sample_values(value: Tensor, sizes: Any, locations: Tensor, weights: Tensor) -> Tensor:
        return DeformableAttention.apply(value, sizes, locations, weights)


class DeformableAttentionMixin(CpuOptimizedMixin):
    layer_replacements: ClassVar[dict[type, type]] = {
        **CpuOptimizedMixin.layer_replacements,
        ops.MultiScaleDeformableAttention: MultiScaleDeformableAttention,
    }


class MSDeformAttnPixelDecoder(DeformableAttentionMixin, layers.MSDeformAttnPixelDecoder):
    def forward(self, feats: list[Tensor]) -> Any:
        if is_cpu_optimized(feats[0], feats[0]):
            feats = [to_channels_last(feats[0]), *feats[1:]]
        return super().forward(feats)
