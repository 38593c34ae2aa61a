"""Pooling the regions of R-CNNs."""

from collections.abc import Sequence

from mmcv import ops
from mmdet.models import roi_heads
from torch import Tensor

from ...backbones.backends.selector import select_head_operators
from ...ops.head_operators import Pool

# The kernel unrolls its samples.
_MAX_SAMPLING_RATIO = 8


class SingleRoIExtractor(roi_heads.SingleRoIExtractor):
    """Pools all the channels of a pixel at once, and on a GPU all levels in one launch."""

    @property
    def is_supported(self) -> bool:
        """Whether `pool_rois` computes the configured layer."""
        layer = self.roi_layers[0]
        is_average = type(layer) is ops.RoIAlign and layer.aligned and layer.pool_mode == "avg"
        return is_average and 0 <= layer.sampling_ratio <= _MAX_SAMPLING_RATIO

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        if not (self.is_supported and len(rois)) or roi_scale_factor is not None:
            return super().forward(feats, rois, roi_scale_factor)
        pool = select_head_operators(feats[0]).create_pool(feats)
        return self.pool_rois(pool, rois.float(), len(feats))

    def pool_rois(self, pool: Pool, rois: Tensor, level_count: int) -> Tensor:
        """Return the channels-last features (R, C, h, w) of `rois` (R, 5)."""
        layers = self.roi_layers[:level_count]
        # A diverged model's boxes must not become indices.
        levels = self.map_roi_levels(rois, len(layers)).clamp(0, len(layers) - 1)
        scales, first = [layer.spatial_scale for layer in layers], layers[0]
        pooled = pool(rois, levels, scales, first.output_size, first.sampling_ratio)
        return pooled.permute(0, 3, 1, 2)
