"""A linear layer's bias and the exact GELU, in one pass over (rows, channels)."""

import triton
import triton.language as tl

SQRT_HALF = tl.constexpr(0.7071067811865476)
PEAK_DENSITY = tl.constexpr(0.3989422804014327)


@triton.jit
def _load_input(p_x, p_bias, tile, channel, rows, channels, ROWS: tl.constexpr):
    """A tile with its bias added, its offsets and its mask."""
    row = tile * ROWS + tl.arange(0, ROWS)
    o_tile = row.to(tl.int64)[:, None] * channels + channel[None, :]
    m_tile = (row < rows)[:, None] & (channel < channels)[None, :]
    bias = tl.load(p_bias + channel, mask=channel < channels, other=0.0).to(tl.float32)
    t_x = tl.load(p_x + o_tile, mask=m_tile, other=0.0).to(tl.float32)
    return t_x + bias[None, :], o_tile, m_tile


@triton.jit
def _compute_normal_cdf(t_x):
    return 0.5 + 0.5 * tl.erf(t_x * SQRT_HALF)


@triton.jit(do_not_specialize=["rows"])
def bias_gelu_forward_kernel(
    p_x, p_bias, p_out, rows, channels, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    """One program: one tile."""
    across = tl.cdiv(channels, WIDTH)
    tile, channel = tl.program_id(0) // across, tl.program_id(0) % across * WIDTH
    channel += tl.arange(0, WIDTH)
    t_x, o_tile, m_tile = _load_input(p_x, p_bias, tile, channel, rows, channels, ROWS)
    tl.store(p_out + o_tile, t_x * _compute_normal_cdf(t_x), mask=m_tile)


@triton.jit(do_not_specialize=["rows", "groups"])
def bias_gelu_backward_kernel(
    p_x, p_bias, p_grad_out, p_grad_x, p_out, p_sums, rows, channels, groups,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One program: every `groups`-th tile of a run of channels. `p_sums` is (groups, channels)."""
    across = tl.cdiv(channels, WIDTH)
    group, channel = tl.program_id(0) // across, tl.program_id(0) % across * WIDTH
    channel += tl.arange(0, WIDTH)
    t_grad_bias = tl.zeros([ROWS, WIDTH], tl.float32)
    for tile in range(group, tl.cdiv(rows, ROWS), groups):
        t_x, o_tile, m_tile = _load_input(p_x, p_bias, tile, channel, rows, channels, ROWS)
        t_grad = tl.load(p_grad_out + o_tile, mask=m_tile, other=0.0).to(tl.float32)
        t_cdf = _compute_normal_cdf(t_x)
        tl.store(p_out + o_tile, t_x * t_cdf, mask=m_tile)
        t_grad *= t_cdf + t_x * PEAK_DENSITY * tl.exp(-0.5 * t_x * t_x)
        tl.store(p_grad_x + o_tile, t_grad, mask=m_tile)
        t_grad_bias += t_grad
    o_sums = group * channels + channel
    tl.store(p_sums + o_sums, tl.sum(t_grad_bias, axis=0), mask=channel < channels)
