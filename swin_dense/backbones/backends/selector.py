"""Backend selection, from the `backend` argument, the device and any modified layers."""

import functools
import logging
import operator
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from ...errors import InputError
from ...ops import gather_attention, reference, sdpa
from ...ops import triton as triton_ops
from ...ops.head_operators import HeadOperators, TritonHeadOperators
from ...ops.modes import (
    HOOK_ATTRIBUTES,
    assume_constant_result,
    get_autocast_dtype,
    get_compute_dtype,
    is_eager_mode,
    is_exporting,
)
from ...ops.reference import AttentionTerms
from ..attention import AttentionFunction
from ..spec import SwinSpec
from .autotune import HEAD_KERNELS, KernelSignature, autotune_backends
from .implementations import Backend, CpuBackend, TritonBackend

BACKENDS = ("auto", "reference", "sdpa", "triton")


class BackendCandidate(NamedTuple):
    description: str
    backend: Backend
    # The attention function, for a backend that calls the layers as modules.
    attn_fn: AttentionFunction | None = None


CANDIDATES = {
    "fused": BackendCandidate("the fused Triton kernels", TritonBackend()),
    "kernel": BackendCandidate(
        "the Triton attention kernel", Backend(), triton_ops.compute_attention
    ),
    "bands": BackendCandidate("the optimized CPU backend", CpuBackend()),
    "sdpa": BackendCandidate("the SDPA backend", Backend(), sdpa.compute_attention),
    "reference": BackendCandidate("the reference backend", Backend(), reference.compute_attention),
}
_TRITON_NAMES = ("fused", "kernel")
_OPTIMIZED_NAMES = (*_TRITON_NAMES, "bands", "sdpa")
_get_hooks = operator.itemgetter(*HOOK_ATTRIBUTES)
_get_parameters = operator.attrgetter("_parameters")
_WRAPPERS = ("forward", "_compiled_call_impl")


class BackendChoice(NamedTuple):
    name: str
    reason: str

    @property
    def backend(self) -> Backend:
        return CANDIDATES[self.name].backend

    def __str__(self) -> str:
        return CANDIDATES[self.name].description + (f" ({self.reason})" if self.reason else "")


class BackendSelector:
    """Selects the backend of one backbone. Its attention layers share the instance."""

    def __init__(self, spec: SwinSpec, backend: str) -> None:
        self.signature, self.backend = KernelSignature.from_spec(spec), backend
        self.has_attention_dropout = bool(spec.attn_drop_rate)
        self.has_gelu = spec.act_cfg["type"] == "GELU"
        self.layer_types: list[type] = []
        # Set by the autotune worker, which runs each candidate in turn.
        self.forced: str | None = None

    @property
    def backend(self) -> str:
        return self._backend

    @backend.setter
    def backend(self, name: str) -> None:
        if name not in BACKENDS:
            raise InputError(f"Unknown backend {name!r}. Choose from: {', '.join(BACKENDS)}.")
        self._backend = name

    def record_layer_types(self, backbone: nn.Module) -> None:
        """Record the original layer types, so that `select` can detect replaced layers."""
        self.layer_types = _list_types(_list_layers(backbone))
        self.dropout_indices, self.gelu_indices = (
            [index for index, layer_type in enumerate(self.layer_types) if layer_type is expected]
            for expected in (nn.Dropout, nn.GELU)
        )

    def select(self, backbone: nn.Module, images: Tensor) -> BackendChoice:
        """Return the best candidate that can run `backbone` on `images`."""
        has_dropout = self.has_attention_dropout and backbone.training
        names, reason = self._rank_candidates(images, has_dropout)
        if CANDIDATES[names[0]].attn_fn is None and (cause := self._find_modified_layers(backbone)):
            return BackendChoice(_select_module_backend(names), cause)
        return BackendChoice(names[0], reason)

    def compute_attention(self, qkv: Tensor, terms: AttentionTerms) -> Tensor:
        """Map qkv (B, H, W, 3C) to (B, H, W, C), for a layer that is called as a module."""
        if is_exporting():
            return gather_attention.compute_attention(qkv, terms)
        names, _ = self._rank_candidates(qkv, terms.dropout > 0)
        attn_fn = CANDIDATES[_select_module_backend(names)].attn_fn
        assert attn_fn is not None
        return attn_fn(qkv, terms)

    def _rank_candidates(self, x: Tensor, has_dropout: bool) -> tuple[tuple[str, ...], str]:
        """Return the supported candidates, best first, and the reason for the first."""
        if self.forced:
            return (self.forced,), ""
        if self.backend == "reference" or x.is_meta or x.shape[0] == 0:
            return ("reference",), ""
        excluded: tuple[str, ...] = ()
        reason = ""
        if has_dropout:
            excluded, reason = _TRITON_NAMES, "the kernels have no attention dropout"
        if torch.jit.is_tracing() or is_exporting():
            excluded, reason = (_OPTIMIZED_NAMES, "tracing needs standard operators")
        elif torch.compiler.is_compiling():
            # The compiler fuses the rest itself, and would freeze the other backends' indices.
            excluded += ("fused", "bands", "sdpa")
        elif not is_eager_mode():
            excluded, reason = (_OPTIMIZED_NAMES, "torch.func needs standard operators")
        if len(set(excluded)) == len(CANDIDATES) - 1:
            names: tuple[str, ...] = ("reference",)
        else:
            precision = get_compute_dtype(x), get_autocast_dtype(x) is not None
            names, device_reason = _get_device_ranking(
                self.backend, *self.signature, x.device, *precision, torch.is_grad_enabled()
            )
            names = (*(name for name in names if name not in excluded), "reference")
            reason = reason or device_reason
        if self.backend == "triton" and names[0] not in _TRITON_NAMES:
            raise InputError(f"backend='triton' cannot run here: {reason}. Use backend='auto'.")
        return names, reason

    def _find_modified_layers(self, backbone: nn.Module) -> str | None:
        """Return the reason why the layers must be called as modules, or None."""
        # Each forward pass asks, so the loops over all layers run in C.
        layers = _list_layers(backbone)
        if _list_types(layers) != self.layer_types or not self.has_gelu:
            return "some layers are not the standard ones"
        if any(getattr(global_hooks, f"_global{name}") for name in HOOK_ATTRIBUTES):
            return "all layers have hooks"
        attributes: list[Any] = list(map(vars, layers))
        if any(chain.from_iterable(map(_get_hooks, attributes))):
            return "some layers have hooks"
        if any(any(map(dict.get, attributes, repeat(name))) for name in _WRAPPERS):
            return "some layers are wrapped"
        if any(layers[index].p and layers[index].training for index in self.dropout_indices):
            return "dropout is on"
        if any(layers[index].approximate != "none" for index in self.gelu_indices):
            return "GELU is approximated"
        return None


def select_head_operators(like: Tensor, backend: str = "auto") -> HeadOperators:
    """Return the heads' operators for the device and precision of `like`.

    As for a backbone, "auto" takes the Triton kernels once they have passed their check.
    """
    if backend not in ("auto", "triton") or not is_eager_mode():
        return HeadOperators()
    dtype = like.dtype if like.is_floating_point() else torch.float32
    return _select_head_operators(backend, like.device, get_autocast_dtype(like) or dtype)


@functools.cache
def _select_head_operators(backend: str, device: torch.device, dtype: torch.dtype) -> HeadOperators:
    if (backend == "auto" and device.type != "cuda") or triton_ops.get_unsupported_reason(
        device, dtype
    ):
        return HeadOperators()
    if backend == "auto":
        result = autotune_backends("null", (HEAD_KERNELS,), device, dtype, False)
        if HEAD_KERNELS not in result.seconds:
            message = f"The heads run on the reference operators: {result.format_summary(False)}."
            print_log(message, logger="current", level=logging.WARNING)
            return HeadOperators()
    return TritonHeadOperators()


@assume_constant_result
def _get_device_ranking(backend: str, *arguments: object) -> tuple[tuple[str, ...], str]:
    return _compute_device_ranking(backend, *arguments)


@functools.cache
def _compute_device_ranking(
    backend: str,
    options: str,
    window: int,
    head_dim: int,
    device: torch.device,
    dtype: torch.dtype,
    autocast: bool,
    training: bool,
) -> tuple[tuple[str, ...], str]:
    reason = triton_ops.get_unsupported_reason(device, dtype, window, head_dim)
    if backend == "triton":
        return () if reason else _TRITON_NAMES, reason or ""
    if backend == "sdpa":
        return ("sdpa",), ""
    if device.type != "cuda":
        return ("bands", "sdpa") if device.type == "cpu" else ("sdpa",), ""
    candidates = ("reference", "sdpa", *(() if reason else reversed(_TRITON_NAMES)))
    result = autotune_backends(options, candidates, device, dtype, autocast)
    summary = "; ".join(filter(None, [result.format_summary(training), reason]))
    return result.rank_backends(training), summary


def _select_module_backend(names: tuple[str, ...]) -> str:
    return next((name for name in names if CANDIDATES[name].attn_fn is not None), "reference")


def _list_layers(backbone: nn.Module) -> list[Any]:
    """Return all submodules. This runs in each forward pass, where `modules()` is too slow."""
    layers: list[Any] = [backbone]
    for layer in layers:
        if layer is not None and (children := layer._modules):
            layers += children.values()
    return [layer for layer in layers[1:] if layer is not None]


def _list_types(layers: list[nn.Module]) -> list[type]:
    """Quantizers replace either a layer or its weight."""
    parameters = chain.from_iterable(map(dict.values, filter(None, map(_get_parameters, layers))))
    return list(map(type, chain(layers, parameters)))
