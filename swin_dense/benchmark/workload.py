"""A config's model with random weights, under the load that a trained one would carry."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor

from ..config.initial_weights import clear_init_cfg
from ..config.loading import translate_build_errors, use_default_scope
from ..engine.hooks.guards import NonFiniteGradientHook
from ..engine.optim.optimizer import enable_fused_optimizer, merge_equal_param_groups
from ..engine.runner.graph_step import GraphStep, get_unsupported_reason, seed_device
from ..heads.fixed_shape import enable_graphs
from ..tasks import get_task
from ..utils.containers import iter_dicts
from ..utils.devices import get_half_dtype, resolve_device
from ..utils.logging import suppress_logging

# COCO's mean number of objects, each with about as many good proposals as a trained RPN gives it.
OBJECTS_PER_IMAGE = 7
_PROPOSALS_PER_OBJECT = 8
# Detections above the score threshold, as a multiple of those that are kept.
_CANDIDATE_MULTIPLE = 3


class Workload:
    """`infer` and `train` each take one step, from decoded images to results or new weights."""

    def __init__(
        self,
        config: Config,
        amp: bool = False,
        backbone_only: bool = False,
        cuda_graphs: bool = True,
    ) -> None:
        self.config = config = copy.deepcopy(config)
        self.amp, self.backbone_only = amp, backbone_only
        self.device = resolve_device()
        clear_init_cfg(config)
        torch.manual_seed(0)
        with use_default_scope(self.config), translate_build_errors(config):
            model = MODELS.build(config.model.backbone if backbone_only else config.model)
            with suppress_logging():
                model.init_weights()
        self.model = revert_sync_batchnorm(model).to(self.device)
        self.uses_graphs = cuda_graphs and self.device.type == "cuda" and not backbone_only
        if self.uses_graphs:
            enable_graphs(self.model)
        if getattr(self.model, "with_rpn", False):
            _fill_proposals(self.model.rpn_head)

    @functools.cached_property
    def optimizer(self) -> Any:
        options = enable_fused_optimizer(
            self.config.get("optim_wrapper") or {"optimizer": {"type": "SGD"}}
        )
        options = {
            key: value for key, value in options.items() if key not in ("loss_scale", "dtype")
        }
        # At a learning rate of zero the work is the same, and the weights do not drift.
        options["optimizer"]["lr"] = 0.0
        with suppress_logging():
            wrapper = build_optim_wrapper(self.model, options | {"type": "OptimWrapper"})
        merge_equal_param_groups(wrapper.optimizer)
        return wrapper

    @functools.cached_property
    def graph_step(self) -> GraphStep | None:
        """The step that `train` takes on a GPU, for the models that it covers."""
        if not self.uses_graphs or get_unsupported_reason(self.model, self.optimizer):
            return None
        guard = NonFiniteGradientHook()
        guard.attach(self.model, self.optimizer.optimizer)
        self.optimizer.optim_context = lambda _: self._create_autocast()
        return GraphStep(self.model, self.optimizer, guard, use_graphs=True)

    def get_resident_bytes(self) -> int:
        """The weights, and the optimizer's state once it has one."""
        tensors = list(self.model.state_dict().values())
        if "optimizer" in vars(self):
            tensors += [
                v for state in self.optimizer.optimizer.state.values() for v in state.values()
            ]
        return sum(tensor.nbytes for tensor in tensors if torch.is_tensor(tensor))

    def make_batch(
        self, size: tuple[int, int], images: int, objects: int = OBJECTS_PER_IMAGE
    ) -> dict[str, Any]:
        """Seeded noise with labels. `objects` is for each image of a detector."""
        random = np.random.default_rng(0)
        bands = self.config.model.backbone.get("in_channels", 3)
        pixels = torch.from_numpy(random.integers(256, size=(images, bands, *size), dtype=np.uint8))
        if self.backbone_only:
            return {"inputs": (pixels.to(self.device) - 127.5) / 64}
        parts = iter_dicts(self.config.model)
        classes = max(part.get("num_classes", part.get("num_things_classes", 1)) for part in parts)
        task = get_task(self.config).require_image_task("The benchmark")
        samples = [task.generate_sample(self.model, random, size, classes, objects) for _ in pixels]
        for sample in samples:
            sample.set_metainfo({"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)})
        return {"inputs": list(pixels), "data_samples": samples}

    def fill_detections(self, batch: dict[str, Any]) -> None:
        """Set the score threshold so that all slots are filled, and NMS has a usual load."""
        if limits := self.get_test_cfgs():
            for limit in limits:
                limit.update(score_thr=0.0, max_per_img=limit["max_per_img"] * _CANDIDATE_MULTIPLE)
            scores = torch.cat([sample.pred_instances.scores for sample in self.infer(batch)])
            threshold = float(scores.min()) * (1 - 1e-5) if len(scores) else 0.0
            for limit in limits:
                limit.update(
                    score_thr=threshold, max_per_img=limit["max_per_img"] // _CANDIDATE_MULTIPLE
                )

    def get_test_cfgs(self) -> list[dict[str, Any]]:
        """The live settings that cut off a detector's results."""
        settings = iter_dicts([getattr(part, "test_cfg", None) for part in self.model.modules()])
        return list({id(c): c for c in settings if {"score_thr", "max_per_img"} <= set(c)}.values())

    @torch.no_grad()
    def infer(self, batch: dict[str, Any]) -> Any:
        if self.model.training:
            self.model.eval()
        with use_default_scope(self.config), self._create_autocast():
            if self.backbone_only:
                return self.model(batch["inputs"])
            samples = [sample.new(metainfo=sample.metainfo) for sample in batch["data_samples"]]
            return self.model.test_step({**batch, "data_samples": samples})

    def train(self, batch: dict[str, Any]) -> dict[str, Any]:
        if not self.model.training:
            self.model.train()
        if step := self.graph_step:
            seed = int(torch.randint(2**31, ()))
            return step.launch_step([step.upload_batch(batch)], lambda _: seed_device(seed))()
        with use_default_scope(self.config):
            with self._create_autocast():
                if self.backbone_only:
                    losses = {"loss": sum(x.mean() for x in self.model(batch["inputs"]))}
                else:
                    data = self.model.data_preprocessor(batch, training=True)
                    losses = self.model.parse_losses(self.model(**data, mode="loss"))[1]
            self.optimizer.update_params(losses["loss"])
        return losses

    def _create_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, get_half_dtype(self.device), enabled=self.amp)


def _fill_proposals(rpn: Any) -> None:
    """An untrained RPN may propose too few boxes, and finds no objects for the mask head."""
    predict, loss_and_predict = rpn.predict, rpn.loss_and_predict

    def fill_slots(*args: Any, **options: Any) -> list[InstanceData]:
        slots = torch.arange(rpn.test_cfg.max_per_img)
        return [instances[slots % len(instances)] for instances in predict(*args, **options)]

    def move_near_objects(maps: Any, samples: list[Any], **options: Any) -> Any:
        losses, proposals = loss_and_predict(maps, samples, **options)
        for instances, sample in zip(proposals, samples, strict=True):
            boxes = sample.gt_instances.bboxes.repeat(_PROPOSALS_PER_OBJECT, 1)[
                : len(instances) // 4
            ]
            instances.bboxes[: len(boxes)] = _jitter_boxes(boxes)
        return losses, proposals

    def fill_batch_slots(inputs: Any, limits: Any) -> tuple[Tensor, Tensor]:
        boxes, logits = propose_boxes(inputs, limits)
        is_valid = logits > -torch.inf
        slots = torch.arange(logits.shape[1], device=logits.device)
        if "boxes" not in inputs.fields:
            slots = slots % is_valid.sum(1, keepdim=True).clamp(min=1)
            return boxes.take_along_dim(slots[..., None], 1), logits.gather(1, slots)
        counts = inputs.fields["counts"][:, None]
        objects = inputs.fields["boxes"].take_along_dim((slots % counts.clamp(min=1))[..., None], 1)
        is_replaced = slots < (_PROPOSALS_PER_OBJECT * counts).minimum(
            is_valid.sum(1)[:, None] // 4
        )
        return _jitter_boxes(objects).where(is_replaced[..., None], boxes), logits

    propose_boxes: Any = getattr(rpn, "propose_boxes", None)
    if propose_boxes:
        rpn.propose_boxes = fill_batch_slots
    rpn.predict, rpn.loss_and_predict = fill_slots, move_near_objects


def _jitter_boxes(boxes: Tensor) -> Tensor:
    """Move the sides of `boxes` (..., N, 4) by up to 6%, alike in each image."""
    sides = (boxes[..., 2:] - boxes[..., :2]).tile(2)
    jitter = torch.arange(4 * boxes.shape[-2], device=boxes.device).view(-1, 4).sin()
    return (boxes + 0.06 * sides * jitter).clamp(min=0)
