"""Everything that differs between detection, segmentation, panoptic and points, behind `Task`."""

from mmengine import Config
from mmengine.registry import MODELS

from ..config.loading import translate_build_errors
from ..config.registry import is_subtype, resolve_type
from ..errors import InputError, format_suggestion
from .base import ImageTask, Task
from .detection import DetectionTask
from .panoptic import PanopticTask
from .point_cloud import PointCloudTask
from .segmentation import SegmentationTask

__all__ = ["TASKS", "ImageTask", "Task", "get_task"]

TASKS: dict[str, Task] = {
    task.name: task
    for task in (DetectionTask(), SegmentationTask(), PanopticTask(), PointCloudTask())
}


_PANOPTIC_FPN = "mmdet.models.detectors.panoptic_two_stage_segmentor.TwoStagePanopticSegmentor"


def get_task(config: Config) -> Task:
    """Return the task that `config.swin_dense_task` names, or else that of the model's class."""
    model = config.model
    with translate_build_errors(config):
        if resolve_type(config, model, MODELS) is None:
            raise InputError(
                f"{config.filename}: model.type is {model.get('type')!r}, which is not registered."
            )
    if is_subtype(config, model, MODELS, _PANOPTIC_FPN):
        raise InputError(
            f"{config.filename} is a two-stage panoptic model, which is not supported. Use "
            "a MaskFormer or a Mask2Former, such as mask2former_panoptic_swin_t."
        )
    if name := config.get("swin_dense_task"):
        if name not in TASKS:
            raise InputError(
                f"{config.filename}: unknown task {name!r}. {format_suggestion(name, TASKS)}"
            )
        return TASKS[name]
    # These are detectors too, whose fusion head has this setting.
    is_panoptic = (model.get("test_cfg") or {}).get("panoptic_on", True)
    if is_panoptic and is_subtype(config, model, MODELS, PanopticTask.model_class):
        return TASKS[PanopticTask.name]
    for task in TASKS.values():
        if is_subtype(config, model, MODELS, task.model_class):
            return task
    raise InputError(
        f"{config.filename}: {model.type} is not a detector, a segmenter or a point model. If it "
        f"works like one, set swin_dense_task in the config to one of: {', '.join(TASKS)}."
    )
