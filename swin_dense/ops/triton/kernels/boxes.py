"""Greedy NMS and max-IoU assignment, for batches of box lists.

They are compiled without fused multiply-adds, so that an IoU is rounded exactly as in PyTorch.
"""

import triton
import triton.language as tl


@triton.jit
def _load_boxes(p_boxes, index, mask):
    p_box = p_boxes + 4 * index
    return (
        tl.load(p_box, mask, 0.0), tl.load(p_box + 1, mask, 0.0),
        tl.load(p_box + 2, mask, 0.0), tl.load(p_box + 3, mask, 0.0),
    )  # fmt: skip


@triton.jit
def _compute_iou(a, b, MIN_UNION: tl.constexpr):
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    shared = width * tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return tl.div_rn(shared, tl.maximum(union, MIN_UNION))


@triton.jit(do_not_specialize=["count"])
def nms_overlap_kernel(p_boxes, p_labels, p_bits, threshold, count, WORDS: tl.constexpr):
    """Bit j of word w in row i says that box i suppresses box 32 * w + j. One program: 64 rows."""
    TILES: tl.constexpr = WORDS // 2
    word, tile = tl.program_id(0) % WORDS, tl.program_id(0) // WORDS % TILES
    box_list = tl.program_id(0) // (WORDS * TILES)
    row, bit = tile * 64 + tl.arange(0, 64), tl.arange(0, 32)[None, :]
    words = tl.zeros([64], tl.int32)
    if word >= 2 * tile and 32 * word < count:
        first, column = box_list * count, word * 32 + bit
        m_row, m_column = row[:, None] < count, column < count
        rows = _load_boxes(p_boxes, first + row[:, None], m_row)
        iou = _compute_iou(rows, _load_boxes(p_boxes, first + column, m_column), 1e-30)
        suppresses = (iou > threshold) & (column > row[:, None])
        if p_labels is not None:
            row_labels = tl.load(p_labels + first + row[:, None], m_row)
            suppresses &= row_labels == tl.load(p_labels + first + column, m_column)
        words = tl.sum(suppresses.to(tl.int32) << bit, axis=1)
    tl.store(p_bits + (box_list.to(tl.int64) * WORDS * 32 + row) * WORDS + word, words)


@triton.jit
def _combine_bits(a, b):
    return a | b


@triton.jit(do_not_specialize=["count"])
def nms_scan_kernel(p_bits, p_valid, p_keep, count, WORDS: tl.constexpr):
    """One program: a list. It resolves 32 boxes serially, and then applies their rows at once."""
    first = tl.program_id(0) * count
    p_bits += tl.program_id(0).to(tl.int64) * WORDS * 32 * WORDS
    word, bit = tl.arange(0, WORDS), tl.arange(0, 32)
    index = word[:, None] * 32 + bit[None, :]
    is_invalid = tl.load(p_valid + first + index, index < count, 0) == 0
    removed = tl.sum(is_invalid.to(tl.int32) << bit[None, :], axis=1)
    for block in range(tl.cdiv(count, 32)):
        t_rows = tl.load(p_bits + (block * 32 + bit)[:, None] * WORDS + word[None, :])
        current = tl.sum(tl.where(word == block, removed, 0), axis=0)
        for step in tl.static_range(32):
            diagonal = tl.load(p_bits + (block * 32 + step) * WORDS + block)
            current |= tl.where((current >> step) & 1 == 0, diagonal, 0)
        is_kept = (current >> bit) & 1 == 0
        removed |= tl.reduce(tl.where(is_kept[:, None], t_rows, 0), 0, _combine_bits)
    tl.store(p_keep + first + index, (removed[:, None] >> bit[None, :]) & 1 == 0, index < count)


@triton.jit(do_not_specialize=["box_count", "box_stride", "capacity"])
def assign_kernel(
    p_boxes, p_valid, p_objects, p_counts, p_peaks, p_assigned,
    box_count, box_stride, capacity, positive_iou, negative_iou, min_iou,
    BLOCK: tl.constexpr, FIND_PEAKS: tl.constexpr,
):  # fmt: skip
    """One program: a block of one image's boxes, against that image's `p_counts` objects.

    FIND_PEAKS only raises `p_peaks` to each object's best IoU. Otherwise boxes are assigned, and
    unless `p_peaks` is None, each object also claims the boxes that reach its peak.
    """
    blocks = tl.cdiv(box_count, BLOCK)
    image, index = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    index += tl.arange(0, BLOCK)
    boxes = _load_boxes(p_boxes, image * box_stride + index, index < box_count)
    is_valid = tl.load(p_valid + image * box_count + index, index < box_count, 0) != 0
    best = tl.zeros([BLOCK], tl.float32)
    nearest, claim = tl.full([BLOCK], 1, tl.int32), tl.zeros([BLOCK], tl.int32)
    object_count = tl.load(p_counts + image).to(tl.int32)
    for number in range(object_count):
        row = image * capacity + number
        iou = _compute_iou(_load_boxes(p_objects, row, number < capacity), boxes, 1e-6)
        if FIND_PEAKS:
            tl.atomic_max(p_peaks + row, tl.max(tl.where(is_valid, iou, 0.0), 0), sem="relaxed")
        else:
            nearest, best = tl.where(iou > best, number + 1, nearest), tl.maximum(best, iou)
            if p_peaks is not None:
                peak = tl.load(p_peaks + row)
                claim = tl.where((iou == peak) & (iou >= min_iou), number + 1, claim)
    if not FIND_PEAKS:
        assigned = tl.where(best >= positive_iou, nearest, tl.where(best < negative_iou, 0, -1))
        assigned = tl.where(object_count > 0, tl.where(claim > 0, claim, assigned), 0)
        p_row = p_assigned + image * box_count + index
        tl.store(p_row, tl.where(is_valid, assigned, -1), index < box_count)
