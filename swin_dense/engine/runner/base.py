"""mmengine's runner with strict loading, and several processes on CPUs."""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any, ClassVar, Self

from mmengine import Config, runner
from mmengine.device import get_device
from mmengine.model import BaseTTAModel, is_model_wrapper
from torch import nn

from ...compat.distributed import wrap_cpu_ddp
from ...datasets.index import DatasetIndex
from ...heads.fixed_shape import enable_graphs
from ...ops.graphs import call_releasing_graphs
from ...tasks import Task
from ...utils.download import redact_url
from ...weights.class_mapping import ClassMapping
from ...weights.load import Checkpoint, load_model
from ..hooks.logger import is_console_record, redact_record


def _run_grouped_by_shape(step: Callable[[Any], list[Any]], batch: dict[str, Any]) -> list[Any]:
    """Padding images to a common shape would make the metrics depend on the batch size."""
    results: list[Any] = []
    for _, images in itertools.groupby(batch["inputs"], key=lambda image: image.shape):
        rows = slice(len(results), len(results) + len(list(images)))
        group = {key: values[rows] for key, values in batch.items()}
        results += call_releasing_graphs(functools.partial(step, group))
    return results


class _CachedTextConfig(Config):
    """A config whose text is cached, since formatting is slow, and has no URL credentials."""

    cached_text: ClassVar[tuple[str, str]] = ("", "")

    @property
    def pretty_text(self) -> str:
        if _CachedTextConfig.cached_text[0] != (content := repr(self._cfg_dict)):
            # mmengine would expand "{{...}}" in a class name or a path when it reads the file.
            text = super().pretty_text.replace("{{", r"{\x7b")
            _CachedTextConfig.cached_text = content, redact_url(text)
        return _CachedTextConfig.cached_text[1]


class Runner(runner.Runner):
    """Loads `checkpoint`, which the caller has opened, in place of the config's `load_from`."""

    checkpoint: Checkpoint | None = None
    task: Task
    index: DatasetIndex | None

    @classmethod
    def from_task(cls, config: Config, task: Task, index: DatasetIndex | None) -> Self:
        """Build a runner whose datasets and metrics use `index`, if it is given."""
        arguments = config._cfg_dict, config.text, config.filename, config.env_variables
        instance = cls.from_cfg(_CachedTextConfig(*arguments))
        instance.task, instance.index = task, index
        return instance

    def build_dataloader(self, dataloader: Any, **options: Any) -> Any:
        if isinstance(dataloader, dict):
            dataloader = self.task.bind_index(dataloader, self.index)
        return super().build_dataloader(dataloader, **options)

    def build_evaluator(self, evaluator: Any) -> Any:
        evaluator = super().build_evaluator(self.task.bind_index(evaluator, self.index))
        for metric in evaluator.metrics:
            if not metric.collect_dir:
                # Through the process group, on CPUs too. The default goes through files in the
                # current directory, which the nodes need not share.
                metric.collect_device = "gpu"
        return evaluator

    @property
    def unwrapped_model(self) -> Any:
        model = self.model
        while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
            model = model.module
        return model

    def build_logger(self, *args: Any, **options: Any) -> logging.Logger:
        logger = super().build_logger(*args, **options)
        logger.addFilter(redact_record)
        logger.handlers[0].addFilter(is_console_record)
        return logger

    def wrap_model(self, wrapper: Any, model: nn.Module) -> nn.Module:
        if self.cfg.get("cuda_graphs", True):
            enable_graphs(model)
        for name in () if isinstance(model, BaseTTAModel) else ("val_step", "test_step"):
            setattr(model, name, functools.partial(_run_grouped_by_shape, getattr(model, name)))
        if self.distributed and get_device() == "cpu":
            return wrap_cpu_ddp(model, self.cfg.get("find_unused_parameters", False))
        return super().wrap_model(wrapper, model)

    def stop_workers(self) -> None:
        """Shut down the loader workers. Garbage collection would take 5 seconds for each."""
        for loop in (self._train_loop, self._val_loop, self._test_loop):
            if isinstance(loop, runner.BaseLoop):
                loop.dataloader._iterator = None

    def load_or_resume(self) -> None:
        if self.checkpoint is not None:
            self.load_model(self.checkpoint, fine_tune=False)

    def load_model(
        self, checkpoint: Checkpoint, fine_tune: bool, class_mapping: ClassMapping | None = None
    ) -> None:
        """Load `checkpoint` strictly. With `fine_tune`, class layers follow `class_mapping`."""
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint.content)
        # A hook may have swapped the weights, as the one for moving averages does.
        checkpoint = Checkpoint(checkpoint.name, checkpoint.content, checkpoint.file)
        load_model(self.unwrapped_model, checkpoint, fine_tune, class_mapping)
        self.checkpoint = None


class TestRunner(Runner):
    def dump_config(self) -> None:
        """The work dir may be a training run's, whose saved config must stay."""
