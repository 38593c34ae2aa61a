"""Bilinear upsampling, cross-entropy and its gradient, without the upsampled logits in memory."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["height", "width", "label_height", "label_width", "ignore_index"])
def upsampled_cross_entropy_kernel(
    p_logits, p_labels, p_rows, p_columns, p_gradient, p_sums,
    height, width, label_height, label_width, ignore_index, gain,
    K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program: the label pixels that lie between four neighboring (B, h, w, K) logits.

    `p_rows` holds the first label row of each of the h cells, the label height, and then each label
    row's fraction within its cell. `p_columns` is alike. `p_sums` (3, programs) gets the loss, and
    the counts of wrong and of ignored pixels.
    """
    cell = tl.program_id(0)
    image, i, j = cell // (height * width), cell // width % height, cell % width
    channel = tl.arange(0, BLOCK)
    m_class = channel < K
    o_00 = cell.to(tl.int64) * K + channel
    down, right = tl.where(i + 1 < height, width * K, 0), tl.where(j + 1 < width, K, 0)
    z_00 = tl.load(p_logits + o_00, m_class, 0.0).to(tl.float32)
    z_01 = tl.load(p_logits + o_00 + right, m_class, 0.0).to(tl.float32)
    z_10 = tl.load(p_logits + o_00 + down, m_class, 0.0).to(tl.float32)
    z_11 = tl.load(p_logits + o_00 + down + right, m_class, 0.0).to(tl.float32)
    g_00, g_01 = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    g_10, g_11 = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    losses, wrong = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    ignored = 0.0
    x_begin, x_end = tl.load(p_columns + j).to(tl.int32), tl.load(p_columns + j + 1).to(tl.int32)
    for y in range(tl.load(p_rows + i).to(tl.int32), tl.load(p_rows + i + 1).to(tl.int32)):
        v = tl.load(p_rows + height + 1 + y)
        z_left, z_right = z_00 + v * (z_10 - z_00), z_01 + v * (z_11 - z_01)
        g_left, g_right = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        p_row = p_labels + (image.to(tl.int64) * label_height + y) * label_width
        for x in range(x_begin, x_end):
            label, u = tl.load(p_row + x).to(tl.int32), tl.load(p_columns + width + 1 + x)
            is_counted = label != ignore_index
            z = tl.where(m_class, z_left + u * (z_right - z_left), float("-inf"))
            # A label that is no class must not pass for a valid one.
            z += tl.where(is_counted & ((label < 0) | (label >= K)), float("nan"), 0.0)
            z -= tl.max(z, 0)
            exponential = tl.exp(z)
            total, is_label = tl.sum(exponential, 0), (channel == label) & is_counted
            losses += tl.where(is_label, -z, 0.0)
            losses += tl.where((channel == 0) & is_counted, tl.log(total), 0.0)
            wrong += tl.where(is_label & (z < 0), 1.0, 0.0)
            ignored += tl.where(is_counted, 0.0, 1.0)
            slope = exponential * tl.where(is_counted, 1.0 / total, 0.0) - is_label.to(tl.float32)
            g_left, g_right = g_left + (1.0 - u) * slope, g_right + u * slope
        g_00, g_01 = g_00 + (1.0 - v) * g_left, g_01 + (1.0 - v) * g_right
        g_10, g_11 = g_10 + v * g_left, g_11 + v * g_right
    tl.atomic_add(p_gradient + o_00, gain * g_00, m_class, sem="relaxed")
    tl.atomic_add(p_gradient + o_00 + right, gain * g_01, m_class, sem="relaxed")
    tl.atomic_add(p_gradient + o_00 + down, gain * g_10, m_class, sem="relaxed")
    tl.atomic_add(p_gradient + o_00 + down + right, gain * g_11, m_class, sem="relaxed")
    tl.store(p_sums + cell, tl.sum(losses, 0))
    tl.store(p_sums + tl.num_programs(0) + cell, tl.sum(wrong, 0))
    tl.store(p_sums + 2 * tl.num_programs(0) + cell, ignored)
