"""Aligned average RoIAlign, of feature pyramids and of cropped object masks.

Bilinear weights are separable, so a program takes one output row of one RoI, sums the rows of
pixels under it, and then applies the weights along x.
"""

import triton
import triton.language as tl


@triton.jit
def _compute_weight(pixel, bin_start, bin_size, extent, RATIO: tl.constexpr):
    """Mean bilinear weight of `pixel` over the samples of the bin that starts at `bin_start`."""
    sample_count = RATIO * 1.0 if RATIO > 0 else tl.maximum(tl.ceil(bin_size), 1.0)
    spacing = bin_size / sample_count
    if RATIO > 0:
        first = (pixel - bin_start) * 0.0
    else:
        first = tl.floor((pixel - 1.0 - bin_start) / tl.maximum(spacing, 1e-6) - 0.5)
        first = tl.maximum(first, 0.0)
    weight = first * 0.0
    # Several adaptive samples are over 0.5 apart, so at most 5 lie within 1 of `pixel`.
    for offset in tl.static_range(RATIO if RATIO > 0 else 6):
        position = bin_start + (first + offset + 0.5) * spacing
        is_valid = (first + offset < sample_count) & (position >= -1.0) & (position <= extent)
        position = tl.minimum(tl.maximum(position, 0.0), extent - 1.0)
        weight += tl.where(is_valid, tl.maximum(1.0 - tl.abs(position - pixel), 0.0), 0.0)
    if RATIO == 0:
        weight *= tl.where(bin_size > 0, 1.0, 0.0)
    return weight / sample_count


@triton.jit
def _compute_span(start, end, extent):
    """The range of pixels that samples between `start` and `end` read."""
    low = tl.minimum(tl.maximum(start, 0.0), extent - 1.0).to(tl.int32)
    high = tl.minimum(tl.maximum(end, 0.0), extent - 1.0).to(tl.int32)
    return tl.maximum(low, 0), tl.minimum(high + 2, extent)


@triton.jit
def roi_align_kernel(
    p_pooled, p_maps, p_rois, p_levels, p_geometry,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BINS: tl.constexpr, RATIO: tl.constexpr,
    C: tl.constexpr, BLOCK_C: tl.constexpr, BACKWARD: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`p_maps` is a tuple of (B, H, W, C) levels, and `p_geometry` their height, width and scale.

    With BACKWARD, `p_pooled` is a gradient, which is added to the float32 `p_maps`.
    """
    BLOCK_X: tl.constexpr = 16
    BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    row = tl.program_id(0) // BLOCKS
    channel = (tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    p_roi, level = p_rois + 5 * (row // HEIGHT), tl.load(p_levels + row // HEIGHT)
    height = tl.load(p_geometry + 3 * level).to(tl.int32)
    width = tl.load(p_geometry + 3 * level + 1).to(tl.int32)
    scale = tl.load(p_geometry + 3 * level + 2)
    p_map = p_maps[0]
    for index in tl.static_range(1, len(p_maps)):
        p_map = tl.where(level == index, p_maps[index], p_map)
    p_map += tl.load(p_roi).to(tl.int64) * height * width * C
    x1, y1 = tl.load(p_roi + 1) * scale - 0.5, tl.load(p_roi + 2) * scale - 0.5
    x2, y2 = tl.load(p_roi + 3) * scale - 0.5, tl.load(p_roi + 4) * scale - 0.5
    bin_height, bin_width = tl.div_rn(y2 - y1, HEIGHT * 1.0), tl.div_rn(x2 - x1, WIDTH * 1.0)
    top = y1 + row % HEIGHT * bin_height
    y_begin, y_end = _compute_span(top, top + bin_height, height)
    x_begin, x_end = _compute_span(x1, x2, width)

    column = tl.arange(0, BINS)[:, None]
    p_bins = p_pooled + (row.to(tl.int64) * WIDTH + column) * C + channel
    m_bins = (column < WIDTH) & (channel < C)
    if BACKWARD:
        t_bins = tl.load(p_bins, mask=m_bins, other=0.0).to(tl.float32)
    else:
        t_bins = tl.zeros([BINS, BLOCK_C], tl.float32)
    for x_start in range(x_begin, x_end, BLOCK_X):
        x = x_start + tl.arange(0, BLOCK_X)
        t_weights = _compute_weight(x[None, :], x1 + column * bin_width, bin_width, width, RATIO)
        m_pixels = (x < x_end)[:, None] & (channel < C)
        if BACKWARD:
            t_pixels = tl.dot(tl.trans(t_weights), t_bins, input_precision=PRECISION)
        else:
            t_pixels = tl.zeros([BLOCK_X, BLOCK_C], tl.float32)
        for y in range(y_begin, y_end):
            y_weight = _compute_weight(y, top, bin_height, height, RATIO)
            p_pixels = p_map + (y * width + x).to(tl.int64)[:, None] * C + channel
            if BACKWARD:
                if y_weight != 0:
                    tl.atomic_add(p_pixels, y_weight * t_pixels, mask=m_pixels, sem="relaxed")
            else:
                t_pixels += y_weight * tl.load(p_pixels, mask=m_pixels, other=0.0).to(tl.float32)
        if not BACKWARD:
            t_bins = tl.dot(t_weights, t_pixels, t_bins, input_precision=PRECISION)
    if not BACKWARD:
        tl.store(p_bins, t_bins, mask=m_bins)


@triton.jit
def mask_align_kernel(
    p_pooled, p_pixels, p_crops, p_boxes,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    """Each box has a row in `p_crops`: an offset into `p_pixels`, left, top, width and height."""
    BLOCK_X: tl.constexpr = 64
    row = tl.program_id(0)
    p_crop, p_box = p_crops + 5 * (row // HEIGHT), p_boxes + 4 * (row // HEIGHT)
    left, upper = tl.load(p_crop + 1).to(tl.float32), tl.load(p_crop + 2).to(tl.float32)
    width, height = tl.load(p_crop + 3).to(tl.int32), tl.load(p_crop + 4).to(tl.int32)
    x1, y1 = tl.load(p_box) - left - 0.5, tl.load(p_box + 1) - upper - 0.5
    x2, y2 = tl.load(p_box + 2) - left - 0.5, tl.load(p_box + 3) - upper - 0.5
    bin_height, bin_width = tl.div_rn(y2 - y1, HEIGHT * 1.0), tl.div_rn(x2 - x1, WIDTH * 1.0)
    top = y1 + row % HEIGHT * bin_height
    y_begin, y_end = _compute_span(top, top + bin_height, height)
    x_begin, x_end = _compute_span(x1, x2, width)

    p_mask, column = p_pixels + tl.load(p_crop), tl.arange(0, BINS)
    bins = tl.zeros([BINS], tl.float32)
    for x_start in range(x_begin, x_end, BLOCK_X):
        x = x_start + tl.arange(0, BLOCK_X)
        sums = tl.zeros([BLOCK_X], tl.float32)
        for y in range(y_begin, y_end):
            pixels = tl.load(p_mask + y * width + x, mask=x < x_end, other=0).to(tl.float32)
            sums += _compute_weight(y, top, bin_height, height, 0) * pixels
        starts = x1 + column[:, None] * bin_width
        bins += tl.sum(_compute_weight(x[None, :], starts, bin_width, width, 0) * sums[None, :], 1)
    tl.store(p_pooled + row.to(tl.int64) * WIDTH + column, bins, mask=column < WIDTH)
