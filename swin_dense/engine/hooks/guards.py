"""Hooks that protect a run from non-finite gradients and from batches without labels."""

from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook
from torch.nn.modules.batchnorm import _BatchNorm

from ...errors import InputError
from ...tasks import Task
from ..optim.optimizer import is_fused

if TYPE_CHECKING:
    from ..runner.train_runner import TrainRunner

# A float16 loss scaler skips up to about 15 steps while it finds its scale.
_MAX_SKIPPED_STEPS = 20
_MIN_CHECKED_STEPS, _MAX_STEPS_WITHOUT_LABELS = 4, 200


class NonFiniteGradientHook(Hook):
    """Skips a step whose gradients are not finite, and stops the run after several in a row."""

    priority = "ABOVE_NORMAL"

    def __init__(self) -> None:
        self.skipped_steps = 0
        self.found_inf: bool | torch.Tensor = True

    def before_train(self, runner: "TrainRunner") -> None:
        self.attach(runner.model, runner.optim_wrapper.optimizer)

    def attach(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Check the gradients of `optimizer`, and save the batch norm statistics of `model`."""
        optimizer.register_step_pre_hook(self._check_gradients)
        norms = [m for m in model.modules() if isinstance(m, _BatchNorm)]
        self.statistics = [b for m in norms for b in m.buffers() if b.is_floating_point()]
        self.counters = [b for m in norms for b in m.buffers() if not b.is_floating_point()]
        self.saved_statistics = [tensor.clone() for tensor in self.statistics]

    def before_train_iter(self, runner: "TrainRunner", **_: Any) -> None:
        # A loss scaler may skip the optimizer, and with it the check.
        self.found_inf = True

    def after_train_iter(self, runner: "TrainRunner", **_: Any) -> None:
        self.skipped_steps = self.skipped_steps + 1 if self.found_inf else 0
        # Batch norm updates its statistics before the gradients are known to be non-finite.
        if self.statistics:
            pair = self.statistics, self.saved_statistics
            torch._foreach_copy_(*(pair if self.skipped_steps else pair[::-1]))
        if not self.skipped_steps:
            return
        is_scaled = hasattr(runner.optim_wrapper, "loss_scaler")
        is_last = runner.iter + 1 == runner.max_iters
        if self.skipped_steps >= _MAX_SKIPPED_STEPS or (
            is_last and self.skipped_steps > 1 and not is_scaled
        ):
            raise self.make_divergence_error(
                f"The loss or its gradient was not finite {self.skipped_steps} times in a row"
            )
        if not is_scaled:
            runner.logger.warning(f"Step {runner.iter + 1} is skipped: its gradient is not finite.")

    def make_divergence_error(self, symptom: str) -> InputError:
        """Return the error for a diverged run, which begins with `symptom`."""
        return InputError(
            f"{symptom}. Lower the learning rate (--cfg-options optim_wrapper.optimizer.lr=...), "
            "clip gradients (optim_wrapper.clip_grad.max_norm=1), or add --no-amp."
        )

    def _check_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        gradients = [
            p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None
        ]
        self.found_inf = ~torch.nn.utils.get_total_norm(gradients).isfinite()
        if is_fused(optimizer):
            # It skips the step on the device, so the host need not wait for the backward pass.
            optimizer.found_inf = self.found_inf.float()  # type: ignore[attr-defined]
        elif self.found_inf:
            # An optimizer leaves parameters that have no gradient as they are.
            optimizer.zero_grad(set_to_none=True)


class EmptyLabelCheckHook(Hook):
    """Stops a run whose augmentation leaves no labels, such as a crop beside every object."""

    priority = "ABOVE_NORMAL"

    def __init__(self, task: Task) -> None:
        self.task, self.steps, self.has_seen_labels = task, 0, False

    def after_train_iter(self, runner: "TrainRunner", data_batch: dict[str, Any], **_: Any) -> None:
        self.steps += 1
        self.has_seen_labels = self.has_seen_labels or any(
            map(self.task.has_labels, data_batch["data_samples"])
        )
        is_last = runner.iter + 1 == runner.max_iters and self.steps >= _MIN_CHECKED_STEPS
        if is_last or self.steps == _MAX_STEPS_WITHOUT_LABELS:
            all_reduce(labeled_rank_count := torch.tensor(int(self.has_seen_labels)))
            if not labeled_rank_count:
                raise InputError(
                    f"No batch in {self.steps} steps held a label, so the model learns nothing. "
                    f"Check the crops, filters and sizes of the pipeline in {runner.cfg.filename}."
                )
