"""A residual branch's bias, drop path, addition, LayerNorm and cast, in one pass.

With `branch` standing for the branch plus its bias, the kernels compute one of:

    no branch    out = norm(x)
    pre-norm     total = x + drop_path(branch); out = norm(total)
    POST_NORM    total = x + drop_path(norm(branch)); out = total, in out's dtype

A pointer that a case does not use is None. A program stays inside one image. PLANAR says that `out`
is stored (B, C, H, W).
"""

import triton
import triton.language as tl


@triton.jit
def _compute_tile_offsets(
    image, tile, tokens, C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
):
    """Offsets (ROWS, WIDTH) in token order and in planar order, and their mask."""
    token, channel = (tile * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None, :]
    start = image.to(tl.int64) * tokens * C
    o_tokens = start + token.to(tl.int64) * C + channel
    return o_tokens, start + channel.to(tl.int64) * tokens + token, (token < tokens) & (channel < C)


@triton.jit
def _load_float(p_tensor, o_tile, m_tile):
    return tl.load(p_tensor + o_tile, mask=m_tile, other=0.0).to(tl.float32)


@triton.jit
def _load_row(p_row, C: tl.constexpr, WIDTH: tl.constexpr):
    channel = tl.arange(0, WIDTH)[None, :]
    return _load_float(p_row, channel, channel < C)


@triton.jit
def _compute_keep_factor(p_draws, image, drop_rate):
    """Drop path's factor for one image."""
    if p_draws is None:
        return 1.0
    else:
        return tl.where(tl.load(p_draws + image) >= drop_rate, 1.0 / (1.0 - drop_rate), 0.0)


@triton.jit
def _standardize(t_x, m_tile, eps, C: tl.constexpr):
    """Each row with zero mean and unit variance, and the factor (ROWS, 1) that scaled it."""
    t_centered = tl.where(m_tile, t_x - tl.sum(t_x, axis=1, keep_dims=True) / C, 0.0)
    factor = tl.rsqrt(tl.sum(t_centered * t_centered, axis=1, keep_dims=True) / C + eps)
    return t_centered * factor, factor


@triton.jit(do_not_specialize=["tokens"])
def residual_norm_forward_kernel(
    p_x, p_branch, p_branch_bias, p_draws, p_weight, p_bias, p_total, p_out,
    tokens, eps, drop_rate,
    C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    POST_NORM: tl.constexpr, PLANAR: tl.constexpr,
):  # fmt: skip
    """One program: a tile of one image's tokens."""
    tiles = tl.cdiv(tokens, ROWS)
    image, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    o_tile, o_planar, m_tile = _compute_tile_offsets(image, tile, tokens, C, WIDTH, ROWS)
    weight, bias = _load_row(p_weight, C, WIDTH), _load_row(p_bias, C, WIDTH)
    t_x = _load_float(p_x, o_tile, m_tile)
    if p_branch is not None:
        t_branch = _load_float(p_branch, o_tile, m_tile) + _load_row(p_branch_bias, C, WIDTH)
        if POST_NORM:
            t_branch = _standardize(t_branch, m_tile, eps, C)[0] * weight + bias
        t_total = t_x + t_branch * _compute_keep_factor(p_draws, image, drop_rate)
        # Rounded first, so that the backward pass normalizes the same values.
        t_total = t_total.to(p_total.dtype.element_ty)
        tl.store(p_total + o_tile, t_total, mask=m_tile)
        t_x = t_total.to(tl.float32)
    if not POST_NORM:
        t_x = _standardize(t_x, m_tile, eps, C)[0] * weight + bias
    if p_out is not None:
        tl.store(p_out + (o_planar if PLANAR else o_tile), t_x, mask=m_tile)


@triton.jit(do_not_specialize=["tokens", "groups"])
def residual_norm_backward_kernel(
    p_input, p_branch_bias, p_draws, p_weight, p_grad_total, p_grad_out,
    p_grad_x, p_grad_branch, p_sums,
    tokens, groups, eps, drop_rate,
    C: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    POST_NORM: tl.constexpr, PLANAR: tl.constexpr,
):  # fmt: skip
    """One program: every `groups`-th tile of one image. `p_input` is what the norm was applied to.

    `p_sums` (programs, 3, C) gets the gradients of the weight, the bias and the branch's bias.
    """
    image, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    weight, keep_factor = (
        _load_row(p_weight, C, WIDTH),
        _compute_keep_factor(p_draws, image, drop_rate),
    )
    t_grad_weight = tl.zeros([ROWS, WIDTH], tl.float32)
    t_grad_bias = tl.zeros([ROWS, WIDTH], tl.float32)
    t_grad_branch_bias = tl.zeros([ROWS, WIDTH], tl.float32)
    for tile in range(group, tl.cdiv(tokens, ROWS), groups):
        o_tile, o_planar, m_tile = _compute_tile_offsets(image, tile, tokens, C, WIDTH, ROWS)
        t_input = _load_float(p_input, o_tile, m_tile)
        t_grad_x, t_grad = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
        if p_grad_total is not None:
            t_grad_x = _load_float(p_grad_total, o_tile, m_tile)
        if p_grad_out is not None:
            t_grad = _load_float(p_grad_out, o_planar if PLANAR else o_tile, m_tile)
        if POST_NORM:
            t_input += _load_row(p_branch_bias, C, WIDTH)
            t_grad_x += t_grad
            t_grad = t_grad_x * keep_factor

        t_unit, factor = _standardize(t_input, m_tile, eps, C)
        t_grad_weight += t_grad * t_unit
        t_grad_bias += t_grad
        t_grad *= weight
        along = tl.sum(t_grad * t_unit, axis=1, keep_dims=True)
        t_grad -= (tl.sum(t_grad, axis=1, keep_dims=True) + along * t_unit) / C
        t_grad = tl.where(m_tile, t_grad * factor, 0.0)

        if not POST_NORM:
            t_grad_x += t_grad
            t_grad = t_grad_x * keep_factor
        tl.store(p_grad_x + o_tile, t_grad_x, mask=m_tile)
        if p_grad_branch is not None:
            tl.store(p_grad_branch + o_tile, t_grad, mask=m_tile)
            t_grad_branch_bias += t_grad

    channel = tl.arange(0, WIDTH)
    p_row_sums = p_sums + tl.program_id(0).to(tl.int64) * 3 * C + channel
    tl.store(p_row_sums, tl.sum(t_grad_weight, axis=0), mask=channel < C)
    tl.store(p_row_sums + C, tl.sum(t_grad_bias, axis=0), mask=channel < C)
    tl.store(p_row_sums + 2 * C, tl.sum(t_grad_branch_bias, axis=0), mask=channel < C)
