"""mmdet's packing, with the same tensors."""

from typing import Any

from mmdet.datasets import transforms

from .memory_layout import make_image_planar


class PackDetInputs(transforms.PackDetInputs):
    def transform(self, results: dict[str, Any]) -> Any:
        return super().transform(make_image_planar(results))
