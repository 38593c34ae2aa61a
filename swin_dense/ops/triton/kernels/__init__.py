"""Triton kernels. Importing one needs Triton; `ops.triton` launches them.

Names: `p_` pointers, `o_` offsets, `m_` masks, `t_` tiles. Image sizes are run-time values that
nothing is specialized on. Sums over tokens are written for each program and added up by the caller,
so the backbone's kernels have no atomics.
"""
