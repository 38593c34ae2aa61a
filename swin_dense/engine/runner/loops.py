"""Training loops whose every step depends only on the seed and the step's number.

A resumed run therefore skips to its step without loading what came before, and ends with the
same weights. One iteration is one optimizer step, however many batches it accumulates.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmengine.dataset import InfiniteSampler
from mmengine.dist import get_rank
from mmengine.registry import DATA_SAMPLERS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from torch import Tensor
from torch.utils.data import BatchSampler

from .graph_step import Batch, seed_device

if TYPE_CHECKING:
    from .train_runner import TrainRunner


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def seed_cpu_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@dataclass(frozen=True)
class SeededBatch:
    """Indices that seed the augmentation of each sample as a loader's worker comes to it."""

    indices: tuple[int, ...]
    seed: int

    def __iter__(self) -> Iterator[int]:
        for position, index in enumerate(self.indices):
            seed_cpu_generators(derive_seed(self.seed, position))
            yield index


class SeededBatchSampler:
    """A batch sampler over the config's own, which a loop can point at any step."""

    def __init__(self, sampler: Any, batch_size: int, inner: Any, drop_last: bool, seed: int):
        self.sampler, self.seed = sampler, seed
        self.batches = (
            DATA_SAMPLERS.build(inner, default_args={"sampler": sampler, "batch_size": batch_size})
            if inner
            else BatchSampler(sampler, batch_size, drop_last)
        )
        self.first_step = self.skipped = 0
        # If set, the size of a step's parts, none of which may be left with one image.
        self.paired_parts = 0

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[SeededBatch]:
        numbered = enumerate(self.batches, start=self.first_step)
        for step, indices in itertools.islice(numbered, self.skipped, None):
            if self.paired_parts and len(indices) % self.paired_parts == 1:
                indices = [*indices, (indices[-1] + 1) % len(self.sampler.dataset)]
            yield SeededBatch(tuple(indices), derive_seed(self.seed, get_rank(), step, 0))


def _iter_remaining_batches(loop: Any, epoch: int) -> Iterator[Any]:
    """The rest of a pass over the data, from the loop's current step."""
    batches = loop.dataloader.batch_sampler
    batches.first_step = epoch * len(batches)
    batches.skipped = loop.iter - batches.first_step
    if hasattr(batches.sampler, "set_epoch"):
        batches.sampler.set_epoch(epoch)
    return iter(loop.dataloader)


class _BatchQueue:
    """A loop's batches. On a GPU, the next one is loaded and uploaded while a step runs."""

    def __init__(self, runner: "TrainRunner", batches: Iterator[Batch]) -> None:
        self.runner, self.batches = runner, batches
        self.pending: list[tuple[Batch, list[Any] | None] | Exception] = []
        # Another package's hook may edit a batch, which must then be uploaded afterwards.
        self.may_upload_early = all(
            type(hook).before_train_iter.__module__.partition(".")[0] in ("mmengine", "swin_dense")
            for hook in runner.hooks
        )

    def __iter__(self) -> "_BatchQueue":
        return self

    def __next__(self) -> tuple[Batch, list[Any] | None]:
        """Return a batch, and its uploaded parts if they exist yet."""
        item = self.pending.pop() if self.pending else (next(self.batches), None)
        if isinstance(item, Exception):
            raise item
        return item

    def prefetch(self) -> None:
        """An error is raised only when its batch is due, so that the current step completes."""
        try:
            batch = next(self.batches)
            parts = _upload_parts(self.runner, batch) if self.may_upload_early else None
            self.pending.append((batch, parts))
        except Exception as error:
            self.pending.append(error)


def _split_batch(runner: "TrainRunner", batch: Batch) -> list[Batch]:
    size = runner.cfg.train_dataloader.batch_size
    starts = range(0, len(batch["inputs"]), size)
    return [{key: values[i : i + size] for key, values in batch.items()} for i in starts]


def _upload_parts(runner: "TrainRunner", batch: Batch) -> list[Any]:
    assert runner.graph_step is not None
    return list(map(runner.graph_step.upload_batch, _split_batch(runner, batch)))


def _run_eager_step(runner: "TrainRunner", batch: Batch, seed: int) -> dict[str, Tensor]:
    torch.manual_seed(seed)
    parts = _split_batch(runner, batch)
    # An epoch's last step may have fewer parts, and must still update.
    runner.optim_wrapper.initialize_count_status(torch.nn.Identity(), 0, len(parts))
    totals: dict[str, Any] = {}
    for part in parts:
        for name, loss in runner.model.train_step(part, runner.optim_wrapper).items():
            totals[name] = totals.get(name, 0) + loss.detach() / len(parts)
    runner.steps_taken = runner.iter + 1
    # In one copy, since the hooks would wait for the device to read each.
    return dict(zip(totals, torch.stack(list(totals.values())).cpu(), strict=True))


def _run_graph_step(
    runner: "TrainRunner", parts: list[Any], seed: int, queue: _BatchQueue
) -> dict[str, Tensor]:
    assert runner.graph_step is not None
    read_losses = runner.graph_step.launch_step(parts, lambda index: seed_device(seed + index))
    runner.steps_taken = runner.iter + 1
    if runner.steps_taken < runner.max_iters:
        queue.prefetch()
    return read_losses()


def _run_step(loop: Any, index: int, item: tuple[Batch, Any], queue: _BatchQueue) -> None:
    runner, (batch, parts) = loop.runner, item
    runner.call_hook("before_train_iter", batch_idx=index, data_batch=batch)
    seed = derive_seed(runner.seed, get_rank(), loop.iter, 1)
    seed_cpu_generators(seed)
    if runner.graph_step is None:
        losses = _run_eager_step(runner, batch, seed)
    else:
        losses = _run_graph_step(runner, parts or _upload_parts(runner, batch), seed, queue)
    runner.call_hook("after_train_iter", batch_idx=index, data_batch=batch, outputs=losses)
    loop._iter += 1
    if runner.signal_hook.stopping:
        raise KeyboardInterrupt


class EpochLoop(EpochBasedTrainLoop):
    def run(self) -> torch.nn.Module:
        # A checkpoint from an epoch's end comes before its validation, so resume just inside it.
        self._epoch = max(self._iter - 1, 0) // len(self.dataloader)
        return super().run()

    def run_epoch(self) -> None:
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        done = self._iter - self._epoch * len(self.dataloader)
        queue = _BatchQueue(self.runner, _iter_remaining_batches(self, self._epoch))
        for index, item in enumerate(queue, start=done):
            _run_step(self, index, item, queue)
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1


class StepLoop(IterBasedTrainLoop):
    def __init__(self, runner: Any, dataloader: Any, **options: Any) -> None:
        # mmengine's constructor starts the workers before the step to resume from is known.
        super().__init__(runner, _UnstartedLoader(dataloader), **options)
        self.dataloader = dataloader

    def run(self) -> torch.nn.Module:
        self.runner.call_hook("before_train")
        self.runner.call_hook("before_train_epoch")
        self._validate_if_due()
        queue = _BatchQueue(self.runner, self._iter_endless_batches())
        self.runner.model.train()
        while self._iter < self._max_iters and not self.stop_training:
            # Visiting every module takes a noticeable share of a GPU step.
            if not self.runner.model.training:
                self.runner.model.train()
            _run_step(self, self._iter, next(queue), queue)
            self._validate_if_due()
        self.runner.call_hook("after_train_epoch")
        self.runner.call_hook("after_train")
        return self.runner.model

    def _iter_endless_batches(self) -> Iterator[Any]:
        is_infinite = isinstance(self.dataloader.batch_sampler.sampler, InfiniteSampler)
        for epoch in itertools.count(0 if is_infinite else self._iter // len(self.dataloader)):
            yield from _iter_remaining_batches(self, epoch)

    def _validate_if_due(self) -> None:
        self._decide_current_val_interval()
        is_due = self._iter % self.val_interval == 0 or self._iter == self._max_iters
        if is_due and self._iter >= self.val_begin and self.runner.val_loop is not None:
            self.runner.val_loop.run()


class _UnstartedLoader:
    def __init__(self, loader: Any) -> None:
        self.dataset = loader.dataset

    def __iter__(self) -> Iterator[Any]:
        return iter(())
