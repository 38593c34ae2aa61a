"""Mask2Former for a trace: its head, and its instance and semantic results."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..heads.task_modules.box_coding import gather_rows
from .detector import compute_sigmoid, pad_images, zero_padding
from .mask_logits import measure_masks
from .transformer import (
    compute_cell_centers,
    describe_levels,
    join_levels,
    replace_deformable_attention,
    split_levels,
)


class ExportableMask2Former(nn.Module):
    """As `ExportableDetector`, but its `masks` are logits (B, N, H, W) over the whole image."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        replace_deformable_attention(model)
        self.model: Any = model
        self.output_names = ["boxes", "scores", "labels", "masks"]

    def forward(self, images: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        model, padded = self.model, pad_images(self.model, images)
        fusion = model.panoptic_fusion_head
        logits, embeddings, features = _run_head(model.panoptic_head, model.extract_feat(padded))
        count = fusion.test_cfg.get("max_per_image", 100)
        scores, index = logits.softmax(2)[..., :-1].flatten(1).topk(count)
        labels = index % fusion.num_classes
        embeddings = gather_rows(embeddings, index // fusion.num_classes)
        masks = _resize_maps(_compute_masks(embeddings, features), padded)
        masks = masks.narrow(2, 0, images.shape[2]).narrow(3, 0, images.shape[3])
        boxes, qualities = measure_masks(masks)
        scores = scores * qualities * (labels < fusion.num_things_classes)
        scores, index = scores.topk(count)
        rows = (index + count * torch.arange(images.shape[0])[:, None]).flatten()
        boxes, labels, masks = (
            x.flatten(0, 1).index_select(0, rows).view(x.shape) for x in (boxes, labels, masks)
        )
        return zero_padding(scores > min_score, boxes, scores, labels, masks)


def compute_semantic_logits(head: Any, maps: Sequence[Tensor], images: Tensor) -> Tensor:
    """Return the logits (B, classes, H, W) of mmseg's Mask2Former `head`, for `images`."""
    logits, embeddings, features = _run_head(head, maps)
    masks = _resize_maps(_compute_masks(embeddings, features), images)
    # Where no query claims a pixel, probabilities near zero decide its label.
    return _compute_masks(logits.softmax(2)[..., :-1].mT, compute_sigmoid(masks))


def _run_head(head: Any, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the last layer's class logits and mask embeddings (B, Q, ...), and mask features."""
    features, memories = _run_pixel_decoder(head.pixel_decoder, maps)
    decoder, levels = head.transformer_decoder, []
    for level, x in enumerate(memories[: head.num_transformer_feat_level]):
        keys = join_levels([head.decoder_input_projs[level](x)]) + head.level_embed.weight[level]
        positions = join_levels([_encode_positions(head.decoder_positional_encoding, x)])
        # Resizing commutes with the product, so only the last masks are computed at full size.
        levels.append((keys, positions, _resize_maps(features, x).flatten(2)))
    queries = head.query_feat.weight.expand(features.shape[0], -1, -1)
    query_positions = head.query_embed.weight.expand_as(queries)
    for index, layer in enumerate(decoder.layers):
        keys, positions, level_features = levels[index % len(levels)]
        is_masked = head.mask_embed(decoder.post_norm(queries)) @ level_features < 0
        # A query whose mask is empty attends everywhere.
        is_masked = is_masked & ~is_masked.all(2, keepdim=True)
        mask = is_masked[:, None].expand(-1, head.num_heads, -1, -1).flatten(0, 1)
        queries = layer(queries, keys, keys, query_positions, positions, cross_attn_mask=mask)
    queries = decoder.post_norm(queries)
    return head.cls_embed(queries), head.mask_embed(queries), features


def _run_pixel_decoder(decoder: Any, maps: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the mask features, and every level's map from the coarsest."""
    inputs = [layer(x) for layer, x in zip(decoder.input_convs, reversed(maps), strict=False)]
    levels, positions, centers = describe_levels(inputs), [], []
    for level, x in enumerate(inputs):
        encoding = _encode_positions(decoder.postional_encoding, x)
        positions.append(encoding + decoder.level_encoding.weight[level][:, None, None])
        centers.append(compute_cell_centers(x, levels["spatial_shapes"][level].flip(0)))
    memory, encodings = join_levels(inputs), join_levels(positions)
    points = torch.cat(centers)[None, :, None]
    for layer in decoder.encoder.layers:
        memory = layer(memory, encodings, None, reference_points=points, **levels)
    outputs = split_levels(memory.mT, levels["level_sizes"])
    for level in reversed(range(len(maps) - len(inputs))):
        x = decoder.lateral_convs[level](maps[level])
        outputs.append(decoder.output_convs[level](x + _resize_maps(outputs[-1], x)))
    return decoder.mask_feature(outputs[-1]), outputs


def _encode_positions(encoding: Any, x: Tensor) -> Tensor:
    """Return the sine `encoding` (1, C, H, W) of a map `x` that has no padding mask.

    Upstream's slice of the last row cannot be traced at a size that was rounded up.
    """
    channel, halves = torch.arange(encoding.num_feats)[:, None], []
    periods = encoding.temperature ** (2 * (channel // 2) / encoding.num_feats)
    for side in x.shape[2:]:
        steps = torch.arange(side) + 1.0
        if encoding.normalize:
            steps = (steps + encoding.offset) / (steps.amax(0) + encoding.eps) * encoding.scale
        halves.append((steps / periods).sin().where(channel % 2 == 0, (steps / periods).cos()))
    rows, columns = halves[0][:, :, None], halves[1][:, None]
    return torch.cat([half.expand(-1, *x.shape[2:]) for half in (rows, columns)])[None]


def _compute_masks(weights: Tensor, maps: Tensor) -> Tensor:
    """Return the sums (B, N, H, W) of `maps` (B, C, H, W) with `weights` (B, N, C)."""
    return (weights @ maps.flatten(2)).unflatten(2, maps.shape[2:])


def _resize_maps(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear")
