"""Shifted-window attention.

The kernels read q, k and v from the unpadded (B, H, W, 3C) tensor and write to the unshifted index,
so shift, padding, partition and mask are index arithmetic. A program owns one head and walks over
every `groups`-th window, which lets it sum parameter gradients in registers. Logits are in base 2.
"""

import triton
import triton.language as tl

from ...reference import MASKED_LOGIT

LOG2E = tl.constexpr(1.4426950408889634)
MASKED = tl.constexpr(MASKED_LOGIT)
_jit = triton.jit(
    do_not_specialize=["height", "width", "heads", "windows", "groups"],
    do_not_specialize_on_alignment=["p_scales"],
)


@triton.jit
def _compute_coordinates(
    window, tile, height, width, M: tl.constexpr, SHIFT: tl.constexpr, TILE: tl.constexpr
):
    """For a tile of a window's slots: the image, y and x in the padded map, and if it is a slot."""
    rows, columns = tl.cdiv(height, M), tl.cdiv(width, M)
    slot = tile * TILE + tl.arange(0, TILE)
    y = window // columns % rows * M + slot // M + SHIFT
    x = window % columns * M + slot % M + SHIFT
    if SHIFT:
        y = tl.where(y >= rows * M, y - rows * M, y)
        x = tl.where(x >= columns * M, x - columns * M, x)
    return window // (rows * columns), y, x, slot < M * M


@triton.jit
def _locate_tokens(
    window, tile, height, width, M: tl.constexpr, SHIFT: tl.constexpr, TILE: tl.constexpr
):
    """For a tile of a window's slots: each token's index, and whether it is real."""
    image, y, x, m_slot = _compute_coordinates(window, tile, height, width, M, SHIFT, TILE)
    return (image * height + y) * width + x, m_slot & (y < height) & (x < width)


@triton.jit
def _locate_gradient_rows(
    window, tile, windows, height, width, M: tl.constexpr, SHIFT: tl.constexpr, TILE: tl.constexpr
):
    """Each slot's row in the gradient, and whether it is a slot. Padded tokens come last."""
    image, y, x, m_slot = _compute_coordinates(window, tile, height, width, M, SHIFT, TILE)
    token, m_real = _locate_tokens(window, tile, height, width, M, SHIFT, TILE)
    rows, columns = tl.cdiv(height, M), tl.cdiv(width, M)
    real = windows // (rows * columns) * height * width
    padded = real + image * (rows * columns * M * M - height * width)
    padded += y * columns * M + x - tl.minimum(y + 1, height) * width
    return tl.where(m_real, token, padded), m_slot


@triton.jit
def _compute_region_ids(
    window, tile, height, width, M: tl.constexpr, SHIFT: tl.constexpr, TILE: tl.constexpr
):
    """For a tile of a window's slots, the edges of the image that each wrapped around."""
    rows, columns = tl.cdiv(height, M), tl.cdiv(width, M)
    slot = tile * TILE + tl.arange(0, TILE)
    down = tl.where(window // columns % rows == rows - 1, M - SHIFT, M)
    across = tl.where(window % columns == columns - 1, M - SHIFT, M)
    return 2 * (slot >= down * M).to(tl.int32) + (slot % M >= across).to(tl.int32)


@triton.jit
def _compute_channel_offsets(token, m_real, start, stride, D: tl.constexpr, DIM: tl.constexpr):
    """Offsets and mask of one head's channels for a tile of tokens: (TILE, DIM)."""
    o_channel = tl.arange(0, DIM)
    o_block = token.to(tl.int64)[:, None] * stride + start + o_channel[None, :]
    return o_block, m_real[:, None] & (o_channel < D)[None, :]


@triton.jit
def _load_qkv(p_qkv, p_padding, token, m_real, start, C, D: tl.constexpr, DIM: tl.constexpr):
    """(TILE, DIM) of q, k or v, in which a padded token takes the projection's bias."""
    p_rows = tl.where(m_real, p_qkv + token.to(tl.int64) * (3 * C), p_padding)
    o_channel = tl.arange(0, DIM)[None, :]
    return tl.load(p_rows[:, None] + start + o_channel, mask=o_channel < D, other=0.0)


@triton.jit
def _compute_bias_offsets(head, q_tile, k_tile, N: tl.constexpr, TILE: tl.constexpr):
    """Offsets and mask of a (TILE, TILE) block of a (heads, N, N) tensor."""
    query, key = q_tile * TILE + tl.arange(0, TILE), k_tile * TILE + tl.arange(0, TILE)
    o_block = (head * N + query[:, None]) * N + key[None, :]
    return o_block, (query < N)[:, None] & (key < N)[None, :]


@triton.jit
def _load_bias(p_bias, head, q_tile, k_tile, N: tl.constexpr, TILE: tl.constexpr):
    """(TILE, TILE) in base 2, with minus infinity for the keys that only fill the tile."""
    o_block, m_block = _compute_bias_offsets(head, q_tile, k_tile, N, TILE)
    t_bias = tl.load(p_bias + o_block, mask=m_block, other=0.0) * LOG2E
    return tl.where((k_tile * TILE + tl.arange(0, TILE) < N)[None, :], t_bias, float("-inf"))


@triton.jit
def _compute_inverse_norm(t_vectors):
    """(TILE,), and zero for a zero vector."""
    t_wide = t_vectors.to(tl.float32)
    square = tl.sum(t_wide * t_wide, axis=1)
    return tl.where(square < 1e-24, 0.0, tl.rsqrt(tl.maximum(square, 1e-24)))


@triton.jit
def _normalize_dots(t_dots, t_q, t_k, COSINE: tl.constexpr):
    """Divide by the vectors' lengths. Done after the product, it leaves q and k unrounded."""
    if COSINE:
        t_dots = t_dots * _compute_inverse_norm(t_q)[:, None] * _compute_inverse_norm(t_k)[None, :]
    return t_dots


@triton.jit
def _apply_shift_mask(
    t_logits, window, q_tile, k_tile, height, width,
    M: tl.constexpr, SHIFT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Only a window in the last row or column has wrapped tokens. Logits are in base 2."""
    if SHIFT:
        rows, columns = tl.cdiv(height, M), tl.cdiv(width, M)
        if window % columns == columns - 1 or window // columns % rows == rows - 1:
            q_region = _compute_region_ids(window, q_tile, height, width, M, SHIFT, TILE)
            k_region = _compute_region_ids(window, k_tile, height, width, M, SHIFT, TILE)
            t_logits += tl.where(q_region[:, None] == k_region[None, :], 0.0, MASKED * LOG2E)
    return t_logits


@triton.jit
def _project_gradient(t_grad, t_vectors, COSINE: tl.constexpr):
    """A cosine ignores length, so the gradient's component along the vector is removed."""
    if COSINE:
        t_wide, inverse = t_vectors.to(tl.float32), _compute_inverse_norm(t_vectors)
        t_grad -= t_wide * (tl.sum(t_grad * t_wide, axis=1) * inverse * inverse)[:, None]
    return t_grad


@_jit
def window_attention_forward_kernel(
    p_qkv, p_padding, p_bias, p_scales, p_out, p_logsum,
    scale, height, width, heads, windows, groups,
    M: tl.constexpr, SHIFT: tl.constexpr, D: tl.constexpr, DIM: tl.constexpr,
    TILE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program: a tile of queries of one head, for a group of windows. Softmax runs online."""
    N: tl.constexpr = M * M
    COSINE: tl.constexpr = p_scales is not None
    C = heads * D
    TILES: tl.constexpr = (N + TILE - 1) // TILE
    program = tl.program_id(0)
    head, q_tile = program % heads, program // heads % TILES
    first = program // (heads * TILES)
    if COSINE:
        scale = tl.load(p_scales + head)
    if TILES == 1:
        t_bias = _load_bias(p_bias, head, 0, 0, N, TILE)

    for window in range(first, windows, groups):
        window = tl.cast(window, tl.int32)
        query, m_query = _locate_tokens(window, q_tile, height, width, M, SHIFT, TILE)
        t_q = _load_qkv(p_qkv, p_padding, query, m_query, head * D, C, D, DIM)
        peak = tl.full([TILE], float("-inf"), tl.float32)
        total = tl.zeros([TILE], tl.float32)
        t_out = tl.zeros([TILE, DIM], tl.float32)
        for k_tile in range(TILES):
            key, m_key = _locate_tokens(window, k_tile, height, width, M, SHIFT, TILE)
            t_k = _load_qkv(p_qkv, p_padding, key, m_key, C + head * D, C, D, DIM)
            t_v = _load_qkv(p_qkv, p_padding, key, m_key, 2 * C + head * D, C, D, DIM)
            t_addend = t_bias if TILES == 1 else _load_bias(p_bias, head, q_tile, k_tile, N, TILE)
            t_dots = tl.dot(t_q, tl.trans(t_k), input_precision=PRECISION)
            t_similarity = _normalize_dots(t_dots, t_q, t_k, COSINE)
            t_logits = t_similarity * (scale * LOG2E) + t_addend
            t_logits = _apply_shift_mask(
                t_logits, window, q_tile, k_tile, height, width, M, SHIFT, TILE
            )
            new_peak = tl.maximum(peak, tl.max(t_logits, axis=1))
            t_weights, decay = tl.exp2(t_logits - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(t_weights, axis=1)
            t_out = tl.dot(
                t_weights.to(t_v.dtype), t_v, t_out * decay[:, None], input_precision=PRECISION
            )
        o_out, m_out = _compute_channel_offsets(query, m_query, head * D, C, D, DIM)
        tl.store(p_out + o_out, t_out / total[:, None], mask=m_out)
        p_row = p_logsum + head + query.to(tl.int64) * heads
        tl.store(p_row, peak + tl.log2(total), mask=m_query)


@_jit
def window_attention_backward_kernel(
    p_qkv, p_padding, p_bias, p_scales, p_out, p_logsum, p_grad_out,
    p_grad_qkv, p_grad_bias, p_grad_scale,
    scale, height, width, heads, windows, groups,
    M: tl.constexpr, SHIFT: tl.constexpr, D: tl.constexpr, DIM: tl.constexpr,
    TILE: tl.constexpr, PRECISION: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, BIAS: tl.constexpr,
):  # fmt: skip
    """Recomputes the weights, and gives the gradients that the last three flags ask for.

    A window of one tile gives all three at once. A larger one takes a launch for each: QUERIES
    (with the scale) holds a query tile and sweeps the keys, KEYS does the reverse, and BIAS holds
    a pair of tiles. Sums over windows are written for each program, and the caller adds them up.
    """
    N: tl.constexpr = M * M
    COSINE: tl.constexpr = p_scales is not None
    C = heads * D
    TILES: tl.constexpr = (N + TILE - 1) // TILE
    POSITIONS: tl.constexpr = TILES * TILES if BIAS else TILES
    program = tl.program_id(0)
    head, position = program % heads, program // heads % POSITIONS
    group = program // (heads * POSITIONS)
    if COSINE:
        scale = tl.load(p_scales + head)
    if BIAS:
        t_bias = _load_bias(p_bias, head, position // TILES, position % TILES, N, TILE)
    t_grad_bias = tl.zeros([TILE, TILE], tl.float32)
    grad_scale = tl.zeros([TILE], tl.float32)

    # Hoisting the address arithmetic out of the loop would spill registers.
    for window in tl.range(group, windows, groups, disable_licm=True):
        window = tl.cast(window, tl.int32)
        t_grad_q = tl.zeros([TILE, DIM], tl.float32)
        t_grad_k, t_grad_v = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, DIM], tl.float32)
        # A row of logit gradients sums to zero, but for the rounding of the stored output.
        drift, mean_similarity = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
        for step in range(1 if BIAS else TILES):
            q_tile = position // TILES if BIAS else position if QUERIES else step
            k_tile = position % TILES if BIAS or KEYS else step
            query, m_query = _locate_tokens(window, q_tile, height, width, M, SHIFT, TILE)
            key, m_key = _locate_tokens(window, k_tile, height, width, M, SHIFT, TILE)
            t_q = _load_qkv(p_qkv, p_padding, query, m_query, head * D, C, D, DIM)
            t_k = _load_qkv(p_qkv, p_padding, key, m_key, C + head * D, C, D, DIM)
            o_out, m_out = _compute_channel_offsets(query, m_query, head * D, C, D, DIM)
            t_grad_out = tl.load(p_grad_out + o_out, mask=m_out, other=0.0)

            t_addend = t_bias if BIAS else _load_bias(p_bias, head, q_tile, k_tile, N, TILE)
            t_dots = tl.dot(t_q, tl.trans(t_k), input_precision=PRECISION)
            t_similarity = _normalize_dots(t_dots, t_q, t_k, COSINE)
            t_logits = t_similarity * (scale * LOG2E) + t_addend
            t_logits = _apply_shift_mask(
                t_logits, window, q_tile, k_tile, height, width, M, SHIFT, TILE
            )
            if TILES == 1:
                # Loading the saved sums would take more registers than finding them again.
                t_weights = tl.exp2(t_logits - tl.max(t_logits, axis=1)[:, None])
                t_weights *= (1.0 / tl.sum(t_weights, axis=1))[:, None]
            else:
                # An infinite sum gives a padded query, whose output is discarded, no weights.
                p_row = p_logsum + head + query.to(tl.int64) * heads
                logsum = tl.load(p_row, mask=m_query, other=float("inf"))
                t_weights = tl.exp2(t_logits - logsum[:, None])
            t_v = _load_qkv(p_qkv, p_padding, key, m_key, 2 * C + head * D, C, D, DIM)
            t_grad_weights = tl.dot(t_grad_out, tl.trans(t_v), input_precision=PRECISION)
            if TILES == 1:
                mean_grad = tl.sum(t_weights * t_grad_weights, axis=1)
            else:
                t_out = tl.load(p_out + o_out, mask=m_out, other=0.0)
                mean_grad = tl.sum(t_out.to(tl.float32) * t_grad_out.to(tl.float32), axis=1)
            t_grad_logits = t_weights * (t_grad_weights - mean_grad[:, None])
            t_grad_dots = _normalize_dots(t_grad_logits * scale, t_q, t_k, COSINE).to(t_q.dtype)
            if QUERIES:
                t_grad_q = tl.dot(t_grad_dots, t_k, t_grad_q, input_precision=PRECISION)
            if KEYS:
                t_grad_k = tl.dot(tl.trans(t_grad_dots), t_q, t_grad_k, input_precision=PRECISION)
                t_narrow = tl.trans(t_weights.to(t_k.dtype))
                t_grad_v = tl.dot(t_narrow, t_grad_out, t_grad_v, input_precision=PRECISION)
            if BIAS:
                t_grad_bias += t_grad_logits
            if QUERIES and COSINE and TILES > 1:
                grad_scale += tl.sum(t_grad_logits * t_similarity, axis=1)
                drift += tl.sum(t_grad_logits, axis=1)
                mean_similarity += tl.sum(t_weights * t_similarity, axis=1)

        grad_scale -= drift * mean_similarity
        if QUERIES or KEYS:
            token, m_real = _locate_tokens(window, position, height, width, M, SHIFT, TILE)
            row, m_slot = _locate_gradient_rows(
                window, position, windows, height, width, M, SHIFT, TILE
            )
            o_result, m_result = _compute_channel_offsets(row, m_slot, head * D, 3 * C, D, DIM)
            p_result = p_grad_qkv + o_result
            if QUERIES:
                t_vectors = _load_qkv(p_qkv, p_padding, token, m_real, head * D, C, D, DIM)
                if COSINE and TILES == 1:
                    # The same sum as above, without holding the similarities in registers.
                    grad_scale += tl.sum(t_grad_q * t_vectors.to(tl.float32), axis=1) / scale
                tl.store(p_result, _project_gradient(t_grad_q, t_vectors, COSINE), mask=m_result)
            if KEYS:
                t_vectors = _load_qkv(p_qkv, p_padding, token, m_real, C + head * D, C, D, DIM)
                tl.store(
                    p_result + C, _project_gradient(t_grad_k, t_vectors, COSINE), mask=m_result
                )
                tl.store(p_result + 2 * C, t_grad_v, mask=m_result)

    if BIAS:
        o_block, m_block = _compute_bias_offsets(
            group * heads + head, position // TILES, position % TILES, N, TILE
        )
        tl.store(p_grad_bias + o_block, t_grad_bias, mask=m_block)
    if QUERIES and COSINE:
        tl.store(p_grad_scale + program, tl.sum(grad_scale, axis=0))
