"""A GPU training step as CUDA graphs: one for each batch shape, and one for the update."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from torch import Tensor

from ...compat.precision import Bfloat16OptimWrapper
from ...heads.fixed_shape import FixedShapeModel
from ...ops.graphs import GraphCache, call_releasing_graphs
from ...ops.modes import is_synchronized_batch_norm
from ...ops.sizes import round_up
from ...structures.batches import PackedBatch, allocate_host_buffer
from ..hooks.guards import NonFiniteGradientHook
from ..optim.optimizer import is_fused, merge_equal_groups, replace_groups

Batch = dict[str, list[Any]]
# Fused optimizers vectorize only tensors that are aligned to 16 bytes.
_ALIGNMENT = 4


def get_unsupported_reason(model: Any, wrapper: Any) -> str | None:
    """Return why `GraphStep` cannot train `model` with this optimizer wrapper, or None."""
    if not issubclass(type(model), FixedShapeModel):
        return f"{type(model).__name__} is not one of the models in swin_dense.heads"
    if type(wrapper) not in (OptimWrapper, AmpOptimWrapper, Bfloat16OptimWrapper):
        return f"the optimizer wrapper is {type(wrapper).__name__}"
    if any(map(is_synchronized_batch_norm, model.modules())):
        return "SyncBN communicates within the step"
    if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        return "some parameters are not float32"
    return None


def seed_device(seed: int) -> None:
    """As `torch.manual_seed`, which takes longer to queue the call for absent device types."""
    torch.default_generator.manual_seed(seed)
    torch.cuda.manual_seed(seed)


class GraphStep:
    """Forward, backward and update for a `FixedShapeModel`, with one synchronization a step.

    Gradients are summed in one buffer, which several processes all-reduce between the graphs.

    Args:
        model: not wrapped in `DistributedDataParallel`.
        use_graphs: if false, the same step runs eagerly.
    """

    def __init__(
        self, model: Any, wrapper: Any, guard: NonFiniteGradientHook, use_graphs: bool
    ) -> None:
        self.model, self.wrapper, self.guard = model, wrapper, guard
        self.parameters = list(model.parameters())
        self.device = self.parameters[0].device
        self.backward_graphs = GraphCache("The training step", open_ended=True)
        self.update_graphs = GraphCache("The optimizer step")
        if not use_graphs:
            self.backward_graphs.max_count = self.update_graphs.max_count = 0
        # The steps before a capture are eager by design.
        wrapper.optimizer._warned_capturable_if_run_uncaptured = True
        self.upload_stream = torch.cuda.Stream()
        sizes = [round_up(parameter.numel(), _ALIGNMENT) for parameter in self.parameters]
        self.flat_gradient = self.parameters[0].new_zeros(sum(sizes))
        self.gradients = [
            part.as_strided(parameter.shape, parameter.stride())
            for part, parameter in zip(
                self.flat_gradient.split(sizes), self.parameters, strict=True
            )
        ]
        # Set whenever the Python code runs, and constant between replays.
        self.loss_names: list[str] = []
        self.used_indices: tuple[int, ...] = ()
        self.update_key: object = None

    def upload_batch(self, batch: Batch) -> PackedBatch | Batch:
        """Start uploading `batch` beside the running step. Return it as is if it has no packing."""
        model, samples = self.model, batch["data_samples"]
        if not (model.get_normalization() and model.is_supported(samples, training=True)):
            return batch
        fields = model.collect_fields(batch)
        with torch.cuda.stream(self.upload_stream):
            return call_releasing_graphs(lambda: PackedBatch.from_fields(fields, self.device))

    def launch_step(
        self, parts: Sequence[PackedBatch | Batch], seed_part: Callable[[int], None]
    ) -> Callable[[], dict[str, Tensor]]:
        """Queue one optimizer step. Return the function that waits for it and gives its losses.

        Args:
            parts: results of `upload_batch`, whose gradients are averaged.
            seed_part: seeds the random generators for the part with this index.
        """
        torch.cuda.current_stream().wait_stream(self.upload_stream)
        rows = []
        for index, part in enumerate(parts):
            seed_part(index)
            rows.append(self._run_backward(part, index, len(parts), lambda i=index: seed_part(i)))  # type: ignore[misc]
        if (world_size := get_world_size()) > 1:
            torch.distributed.all_reduce(self.flat_gradient.div_(world_size))
        losses = rows[0] if len(rows) == 1 else torch.stack(rows).mean(0)
        statistics = self._run_update()
        joined = torch.cat([losses, statistics]) if statistics is not None else losses
        # `parts` must outlive the step, or the upload stream would reuse their memory.
        return functools.partial(self._read_results, joined, parts)

    def _read_results(self, results: Tensor, _: Any) -> dict[str, Tensor]:
        losses, statistics = results.cpu().tensor_split([len(self.loss_names)])
        if len(statistics):
            self.guard.found_inf = bool(statistics[0])
        if len(statistics) > 1:
            name = f"train/{self.wrapper.grad_name}"
            self.wrapper.message_hub.update_scalar(name, float(statistics[1]))
        return dict(zip(self.loss_names, losses, strict=True))

    def _run_backward(
        self, part: PackedBatch | Batch, index: int, count: int, reseed: Callable[[], None]
    ) -> Tensor:
        model = self.model

        def backpropagate(buffer: Tensor | None = None) -> list[Tensor]:
            with self.wrapper.optim_context(model):
                if isinstance(part, PackedBatch):
                    fields = part._replace(buffer=buffer).unpack()  # type: ignore[arg-type]
                    losses = model.compute_losses(model.normalize_images(fields), fields)
                else:
                    losses = model(**model.data_preprocessor(part, True), mode="loss")
            total, logged = model.parse_losses(losses)
            self._add_gradients(total / count if count > 1 else total, overwrite=not index)
            self.loss_names = list(logged)
            return [torch.stack([value.detach().float() for value in logged.values()])]

        def get_state() -> list[Tensor]:
            return [self.flat_gradient, *self.guard.statistics, *self.guard.counters]

        if not isinstance(part, PackedBatch):
            return backpropagate()[0]
        with self.wrapper.optim_context(model):
            is_capturable = model.is_capturable(part.buffer)
        if not is_capturable:
            self.backward_graphs.disable("the heads' Triton kernels are not in use")
        key = part.layout, index == 0, count
        return self.backward_graphs.run(
            backpropagate, [part.buffer], model, key, get_state, reseed
        )[0]

    def _add_gradients(self, loss: Tensor, overwrite: bool) -> None:
        if scaler := getattr(self.wrapper, "loss_scaler", None):
            loss = scaler.scale(loss)
        indices = [i for i, parameter in enumerate(self.parameters) if parameter.requires_grad]
        values = torch.autograd.grad(loss, [self.parameters[i] for i in indices], allow_unused=True)
        used = {i: value for i, value in zip(indices, values, strict=True) if value is not None}
        if len(used) < len(indices) and overwrite:
            # A later part or another process may reach what this part did not.
            self.flat_gradient.zero_()
        is_shared = get_world_size() > 1
        reached = indices if is_shared else used if overwrite else {*used, *self.used_indices}
        self.used_indices = tuple(sorted(reached))
        # One launch takes only tensors whose strides match, and a convolution's may not.
        combine: Any = torch._foreach_copy_ if overwrite else torch._foreach_add_
        groups: dict[bool, list[tuple[Tensor, Tensor]]] = {}
        for i, value in used.items():
            target = self.gradients[i]
            # A 1x1 kernel's gradient is contiguous, but has channels-last strides.
            value = value.view(-1).view(value.shape) if value.is_contiguous() else value
            groups.setdefault(value.stride() == target.stride(), []).append((target, value))
        for pairs in groups.values():
            combine([target for target, _ in pairs], [value for _, value in pairs])

    def _run_update(self) -> Tensor | None:
        """Return the skip flag and any clipped norm, or None if the wrapper took the step."""
        wrapper, optimizer = self.wrapper, self.wrapper.optimizer
        if hasattr(wrapper, "loss_scaler") or not is_fused(optimizer):
            with self._attach_gradients():
                call_releasing_graphs(wrapper.step)
            return None
        groups = merge_equal_groups(optimizer.param_groups)
        rates = allocate_host_buffer(len(groups), torch.float32, self.device)
        rates.numpy()[:] = [group["lr"] for group in groups]
        key = self.used_indices, repr([{**g, "lr": 0, "params": 0} for g in groups])

        def update(rates: Tensor) -> list[Tensor]:
            # A tensor, since a graph would freeze a number.
            merged: Any = [
                g | {"lr": lr, "capturable": True} for g, lr in zip(groups, rates, strict=True)
            ]
            with self._attach_gradients(), replace_groups(optimizer, merged):
                norms = []
                if wrapper.clip_grad_kwargs:
                    used = [p for group in merged for p in group["params"] if p.grad is not None]
                    norms.append(wrapper.clip_func(used, **wrapper.clip_grad_kwargs))
                optimizer.step()
            return [torch.stack([optimizer.found_inf, *(n for n in norms if n is not None)])]

        def get_state() -> list[Tensor]:
            moments = [value for state in optimizer.state.values() for value in state.values()]
            return [self.flat_gradient, *self.parameters, *filter(torch.is_tensor, moments)]

        members = tuple(tuple(map(id, group["params"])) for group in groups)
        root = optimizer.state, wrapper.clip_grad_kwargs, self.parameters
        inputs = [rates.to(self.device, non_blocking=True)]
        previous_key, self.update_key = self.update_key, key
        if previous_key in (None, key):
            (statistics,) = self.update_graphs.run(update, inputs, root, (key, members), get_state)
        else:
            # A scheduled momentum is never captured, so the cache would copy the state in vain.
            (statistics,) = update(*inputs)
        # Schedulers warn unless this has advanced.
        wrapper._global_step = getattr(wrapper, "_global_step", -1) + 1
        return statistics

    @contextlib.contextmanager
    def _attach_gradients(self) -> Any:
        for index in self.used_indices:
            self.parameters[index].grad = self.gradients[index]
        try:
            yield
        finally:
            for parameter in self.parameters:
                parameter.grad = None
