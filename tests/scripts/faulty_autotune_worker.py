"""`autotune_worker` on small inputs, with more candidates that each fail in one way."""

import ctypes
import os
import time

from swin_dense.backbones.backends import autotune_worker, selector
from swin_dense.backbones.backends.implementations import Backend
from swin_dense.ops import sdpa


def unshifted(qkv, terms):
    return sdpa.compute_attention(qkv, terms._replace(shift=0))


def padded_with_zeros(qkv, terms):
    return sdpa.compute_attention(qkv, terms._replace(padding=0 * terms.padding))


def wrong_gradient(qkv, terms):
    return sdpa.compute_attention(
        qkv, terms._replace(bias=terms.bias.detach().lerp(terms.bias, 0.9))
    )


def not_a_number(qkv, terms):
    return sdpa.compute_attention(qkv, terms) * float("nan")


def raising(qkv, terms):
    raise RuntimeError("out of resources")


def slow(qkv, terms):
    time.sleep(0.1)
    return sdpa.compute_attention(qkv, terms)


def crashing(qkv, terms):
    ctypes.string_at(0)


def hanging(qkv, terms):
    time.sleep(1000)


if __name__ == "__main__":
    with open(os.environ["WORKER_START_LOG"], "a") as file:
        file.write("x")
    wrong = unshifted, padded_with_zeros, wrong_gradient, not_a_number
    for attend in (*wrong, raising, slow, crashing, hanging):
        selector.CANDIDATES[attend.__name__] = selector.BackendCandidate("", Backend(), attend)
    autotune_worker.INPUT_SHAPES, autotune_worker.ROUNDS = ((2, 9, 19), (1, 22, 11)), 1
    autotune_worker.main()
