"""The batched operators of the heads: a plain PyTorch reference, and the same as Triton kernels."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torchvision
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import cross_entropy
from .modes import copy_to_device, disable_autocast
from .roi_align import roi_align
from .triton import head_launchers as launchers

# Takes rois (R, 5), levels (R,), each level's scale, the output size and the sampling ratio.
Pool = Callable[[Tensor, Tensor, Sequence[float], Sequence[int], int], Tensor]
# Above this, one NMS call for each class is faster than one call with offset boxes.
_MAX_OFFSET_BOXES = 4096


class HeadOperators:
    """The reference. Its shapes depend on the data, so on a GPU it synchronizes."""

    is_static: ClassVar[bool] = False

    def create_pool(self, maps: Sequence[Tensor]) -> Pool:
        """Return aligned average RoIAlign over `maps` (B, C, H, W), giving (R, h, w, C)."""

        def pool(rois: Tensor, levels: Tensor, scales: Any, size: Any, ratio: int) -> Tensor:
            levels = levels.cpu()
            indices = [(levels == level).nonzero()[:, 0] for level in range(len(scales))]
            dtype = torch.promote_types(maps[0].dtype, torch.float32)
            pooled = rois.new_zeros(len(rois), *size, maps[0].shape[1], dtype=dtype)
            for x, scale, index in zip(
                maps, scales, copy_to_device(indices, rois.device), strict=False
            ):
                if len(index):
                    pooled.index_add_(0, index, roi_align(x, rois[index], size, scale, ratio))
                elif x.requires_grad:
                    # DistributedDataParallel waits for a gradient from every level.
                    pooled[0, 0, 0, 0] += 0 * x[0, 0, 0, 0]
            return pooled

        return pool

    def pool_masks(
        self, pixels: Tensor, crops: Tensor, boxes: Tensor, size: Sequence[int]
    ) -> Tensor:
        """Return RoIAlign of each box's mask: (R, *size).

        Args:
            pixels: uint8, the flattened crops of all masks.
            crops: (R, 5), the offset in `pixels`, left, top, width and height for each box.
            boxes: (R, 4), in image coordinates.
        """
        pooled = boxes.new_empty(len(boxes), *size)
        distinct, owners = crops.cpu().unique(dim=0, return_inverse=True)
        for number, (offset, left, top, width, height) in enumerate(distinct.tolist()):
            (index,) = copy_to_device([(owners == number).nonzero()[:, 0]], boxes.device)
            mask = pixels[offset : offset + height * width].view(1, 1, height, width).float()
            shifted = boxes[index]
            shifted[:, 0::2] -= left
            shifted[:, 1::2] -= top
            with disable_autocast(mask):
                pooled[index] = torchvision.ops.roi_align(mask, [shifted], size, 1, 0, True)[:, 0]
        return pooled

    def suppress_boxes(
        self, boxes: Tensor, is_valid: Tensor, labels: Tensor | None, threshold: float
    ) -> Tensor:
        """Return which of `boxes` (lists, N, 4), sorted by descending score, greedy NMS keeps.

        With `labels` (lists, N), only a box of the same label suppresses another.
        """
        keep = torch.zeros_like(is_valid)
        for row, valid in enumerate(is_valid):
            index = valid.nonzero()[:, 0]
            candidates, ranks = boxes[row, index], -index.float()
            if labels is None or not len(index):
                kept = torchvision.ops.nms(candidates, ranks, threshold)
            elif len(index) > _MAX_OFFSET_BOXES:
                kept = torchvision.ops.boxes._batched_nms_vanilla(
                    candidates, ranks, labels[row, index], threshold
                )
            else:
                # In float32 the offsets would round the boxes of late classes.
                candidates = candidates.double()
                candidates += labels[row, index, None] * (candidates.max() - candidates.min() + 1)
                kept = torchvision.ops.nms(candidates, ranks.double(), threshold)
            keep[row].index_fill_(0, index[kept], True)
        return keep

    def assign_boxes(
        self,
        boxes: Tensor,
        is_valid: Tensor,
        objects: Tensor,
        counts: Tensor,
        thresholds: tuple[float, float, float | None],
    ) -> Tensor:
        """Return for each box its object's index + 1, 0 for background, or -1 to ignore it.

        Args:
            boxes: (B or 1, N, 4).
            is_valid: (B, N). Other boxes are ignored, and no object claims them.
            objects: (B, G, 4), of which the first `counts` (B,) of each image are real.
            thresholds: as for `match_overlaps`.
        """
        assigned = torch.zeros_like(is_valid, dtype=torch.long)
        for image, count in enumerate(counts.tolist()):
            if count:
                candidates = boxes[image % len(boxes)]
                overlaps = torchvision.ops.box_iou(objects[image, :count], candidates).nan_to_num_(
                    0
                )
                overlaps.masked_fill_(~is_valid[image], -1)
                assigned[image] = match_overlaps(overlaps, *thresholds)[0]
        return assigned.masked_fill_(~is_valid, -1)

    def compute_cross_entropy(
        self, logits: Tensor, labels: Tensor, *options: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `cross_entropy.compute_cross_entropy`."""
        return cross_entropy.compute_cross_entropy(logits, labels, *options)


def match_overlaps(
    overlaps: Tensor, positive_iou: float, negative_iou: float, min_iou: float | None
) -> tuple[Tensor, Tensor]:
    """Return each box's assignment and best IoU, from `overlaps` (objects, boxes).

    Unless `min_iou` is None, an object whose best IoU reaches it also claims its best boxes.
    """
    best, nearest = overlaps.max(0)
    is_background = (best >= 0) & (best < negative_iou)
    assigned = torch.where(best >= positive_iou, nearest + 1, is_background.long() - 1)
    if min_iou is not None:
        peak = overlaps.amax(1, keepdim=True)
        numbers = torch.arange(1, len(peak) + 1, dtype=torch.int32, device=peak.device)
        # The last claim wins, as in mmdet's loop.
        claim = ((overlaps == peak) * (numbers[:, None] * (peak >= min_iou))).amax(0)
        assigned = torch.where(claim > 0, claim, assigned)
    return assigned, best


class TritonHeadOperators(HeadOperators):
    """Fixed shapes and no synchronization, so that a CUDA graph can record them."""

    is_static = True

    def create_pool(self, maps: Sequence[Tensor]) -> Pool:
        levels = [x.permute(0, 2, 3, 1).contiguous() for x in maps]
        gradients: list[Tensor] = []
        link = _CollectGradients.apply(gradients, *levels)
        detached = [x.detach() for x in levels]
        return lambda *arguments: _Pool.apply(link, gradients, detached, *arguments)

    def pool_masks(
        self, pixels: Tensor, crops: Tensor, boxes: Tensor, size: Sequence[int]
    ) -> Tensor:
        return launchers.pool_masks(pixels, crops.contiguous(), boxes.contiguous(), list(size))

    def suppress_boxes(
        self, boxes: Tensor, is_valid: Tensor, labels: Tensor | None, threshold: float
    ) -> Tensor:
        if boxes.shape[1] > launchers.MAX_NMS_BOXES:
            return super().suppress_boxes(boxes, is_valid, labels, threshold)
        labels = None if labels is None else labels.contiguous()
        return launchers.suppress_boxes(
            boxes.contiguous(), is_valid.contiguous(), labels, float(threshold)
        )

    def assign_boxes(
        self,
        boxes: Tensor,
        is_valid: Tensor,
        objects: Tensor,
        counts: Tensor,
        thresholds: tuple[float, float, float | None],
    ) -> Tensor:
        tensors: Any = [tensor.contiguous() for tensor in (boxes, is_valid, objects, counts)]
        return launchers.assign_boxes(*tensors, *thresholds)

    def compute_cross_entropy(
        self, logits: Tensor, labels: Tensor, *options: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        sums, gradient = launchers.compute_cross_entropy(
            logits.contiguous(), labels.contiguous(), *options
        )
        totals = sums.sum(1, dtype=torch.float64)
        return totals[0].float(), totals[1:].long(), gradient


class _CollectGradients(torch.autograd.Function):
    """Hands the levels the `gradients` that all `_Pool` nodes on its output have added up.

    Otherwise each use of the pyramid would fill, cast and add a gradient of the pyramid's size.
    """

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *levels: Tensor) -> Tensor:
        ctx.gradients, ctx.dtype = gradients, levels[0].dtype
        ctx.set_materialize_grads(False)
        return levels[0].new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Any) -> tuple[Tensor | None, ...]:
        results = [gradient.to(ctx.dtype) for gradient in ctx.gradients]
        ctx.gradients.clear()
        return None, *results


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, gradients: list[Tensor], maps: Any, *rest: Any) -> Tensor:
        rois, levels, scales, size, ratio = rest
        rois, scales = rois.float().contiguous(), list(map(float, scales))
        ctx.gradients, ctx.shapes = gradients, [x.shape for x in maps]
        ctx.arguments = rois, levels.contiguous(), scales, ratio
        return launchers.pool_rois(maps[: len(scales)], *ctx.arguments[:3], list(size), ratio)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.gradients:
            ctx.gradients += [grad.new_zeros(shape, dtype=torch.float32) for shape in ctx.shapes]
        used = ctx.gradients[: len(ctx.arguments[2])]
        launchers.add_roi_gradients(used, grad.contiguous(), *ctx.arguments)
        return grad.new_empty(0), *[None] * 7
