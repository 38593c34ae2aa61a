"""The `export` command."""

import copy
import functools
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import heads
from ..config.loading import use_default_scope
from ..config.options import EvaluateOptions, ExportOptions
from ..engine.hooks.best_metric import PRIMARY_METRICS
from ..engine.hooks.report import filter_finite_metrics
from ..errors import InputError
from ..inference.exported_model import EXPORT_FORMAT_VERSION
from ..inference.trained_model import TrainedModel
from ..tasks import TASKS
from ..tiling import TileGrid, remove_resize_transforms
from ..utils.containers import to_builtin_types
from ..utils.devices import disable_tf32, resolve_device, use_device
from ..utils.files import atomic_write
from .isolation import isolate_global_state
from .testing import build_test_runner

if TYPE_CHECKING:
    from ..deploy.serving import ServedModel

# (batch, height, width). The last two leave the pyramid's upper levels without a region.
_CHECKED_SHAPES = ((1, 224, 320), (3, 101, 135), (1, 33, 530))
# Rounding can flip a bit of an attention mask or swap two queries, which changes a result.
_QUERY_ATTEMPT_COUNT = 3
_MAX_BYTES = 2**31 - 2**24
_MAP_TOLERANCE, _MIOU_TOLERANCE = 0.002, 0.1


def export_model(options: ExportOptions) -> Path:
    """Write the ONNX file if it passes verification, and return its path."""
    if (path := Path(options.out)).suffix != ".onnx":
        raise InputError(f"--out {path} must end in .onnx.")
    if options.data and options.backbone_only:
        raise InputError("--data evaluates a whole model, so omit --backbone-only.")
    _require_export_packages()
    from ..deploy.detector import get_test_cfg, has_queries
    from ..deploy.serving import ServedModel
    from ..deploy.tracing import freeze_input
    from ..deploy.winograd import rewrite_convolutions

    device = resolve_device(options.device)
    trained = TrainedModel.from_checkpoint(options.checkpoint, options.config)
    task_name = trained.task.require_image_task("Export").name
    target = "backbone" if options.backbone_only else task_name
    _check_exportable(trained.model, target)
    if type(trained.model).__name__ == "DINO":
        # Upstream's class fails on the small images that the file pads.
        trained.model.__class__ = heads.DINO
    expected_metrics = compute_metrics(options) if options.data else {}

    print("Tracing the model, which can take a few minutes.", flush=True)
    graph = _trace_model(trained, target)
    if options.winograd:
        rewrite_convolutions(graph)
    for key, value in _build_metadata(trained, target).items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    print("Checking the file in ONNX Runtime.", flush=True)
    with torch.no_grad(), disable_tf32(), use_default_scope(trained.config):
        summary = _verify_graph(ServedModel(graph.SerializeToString()), trained, target, device)
    if target == "detection":
        model = trained.model
        freeze_input(graph, "min_score", 0 if has_queries(model) else get_test_cfg(model).score_thr)
    content = graph.SerializeToString()
    if options.data:
        for key, actual in compute_metrics(options, ServedModel(content)).items():
            expected = expected_metrics[key]
            line = f"{key} is {actual:.4f} for the file, and {expected:.4f} for the checkpoint"
            if abs(actual - expected) > (_MIOU_TOLERANCE if key == "mIoU" else _MAP_TOLERANCE):
                raise InputError(f"The export is discarded: {line}.")
            print(f"{line}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temp_path:
        temp_path.write_bytes(content)
    print(f"Wrote {path}. ONNX Runtime {summary}.")
    return path


def compute_metrics(
    options: ExportOptions, served: "ServedModel | None" = None
) -> dict[str, float]:
    """Return the primary metrics on `options.data`, of `served` or else of the checkpoint."""
    from ..deploy.verification import StableSort

    with (
        tempfile.TemporaryDirectory() as work_dir,
        isolate_global_state(),
        use_device(options.device),
        disable_tf32(),
    ):
        settings: Any = {"data": options.data, "device": options.device, "work_dir": work_dir}
        runner, _ = build_test_runner(
            EvaluateOptions(options.checkpoint, options.config, **settings)
        )
        model = runner.unwrapped_model
        test_step = model.test_step

        def run_reference_step(batch: Any) -> Any:
            with StableSort():
                return test_step(batch)

        model.test_step = _make_served_step(served) if served else run_reference_step
        try:
            metrics = filter_finite_metrics(runner.test())
        finally:
            runner.stop_workers()
    return {key: metrics[key] for key in PRIMARY_METRICS if key in metrics}


def _make_served_step(served: "ServedModel") -> Any:
    """Return the `test_step` with which `Predictor` runs the file."""
    if tile := served.metadata["preprocessing"]["tile"]:
        task = TASKS[served.metadata["task"]].require_image_task("Export")
        return task.make_tiled_step(served, TileGrid(tile))
    return served.test_step


def _require_export_packages() -> None:
    required = ("onnx", "onnxscript", "onnxruntime")
    missing = [name for name in required if not importlib.util.find_spec(name)]
    if "onnxruntime" in missing and sys.version_info >= (3, 15):
        raise InputError(
            "ONNX export is unavailable on Python 3.15 and later: it verifies the file with "
            "onnxruntime, which has no build for them. Export the same checkpoint on Python 3.14, "
            'after pip install ".[export]" in a checkout.'
        )
    if missing:
        raise InputError(
            f"Exporting needs {', '.join(missing)}. Install the extra: "
            'pip install ".[export]" in a checkout.'
        )


def _check_exportable(model: Any, target: str) -> None:
    """`target` is "backbone" or the name of a task."""
    from ..deploy.detector import check_detector_supported
    from ..deploy.segmenter import check_segmenter_supported

    module = model.backbone if target == "backbone" else model
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > _MAX_BYTES:
        raise InputError("This model is over the 2 GB limit of an ONNX file.")
    if target == "detection":
        check_detector_supported(model)
    elif target == "segmentation":
        check_segmenter_supported(model)
    elif target != "backbone":
        raise InputError(f"A model of the task {target!r} cannot be exported. Add --backbone-only.")


def _trace_model(trained: TrainedModel, target: str) -> Any:
    from ..deploy.detector import ExportableDetector
    from ..deploy.dino import export_dino
    from ..deploy.mask2former import ExportableMask2Former
    from ..deploy.segmenter import export_segmenter
    from ..deploy.tracing import to_onnx

    model, band_count = copy.deepcopy(trained.model), trained.image_format.bands
    if target == "segmentation":
        return export_segmenter(model, band_count, trained.metadata.flags["tile"])
    if target == "detection" and type(model).__name__ == "DINO":
        return export_dino(model, band_count)
    if target == "detection":
        wrapper = ExportableMask2Former if hasattr(model, "panoptic_head") else ExportableDetector
        module, min_score = wrapper(model).eval(), torch.tensor(0.5)
        return to_onnx(module, band_count, "images", module.output_names, min_score=min_score)
    map_count = len(trained.model.backbone(torch.zeros(1, band_count, 64, 64)))
    return to_onnx(model.backbone, band_count, "images", [f"map_{n}" for n in range(map_count)])


def _verify_graph(
    served: "ServedModel", trained: TrainedModel, target: str, device: torch.device
) -> str:
    """Compare `served` with the checkpoint on random images, and return a summary."""
    from ..deploy import verification
    from ..deploy.detector import has_queries

    model, shapes = trained.model.to(device), list(_CHECKED_SHAPES)
    test_step, tile = model.test_step, trained.metadata.flags["tile"]
    if target == "segmentation" and (tile or model.test_cfg.get("mode") == "slide"):
        # At least two windows along each axis, of which the last is off the stride.
        height, width = (tile, tile) if tile else model.test_cfg.crop_size
        shapes.append((1, height + 21, width + 35))
        if tile:
            task = trained.task.require_image_task("Export")
            test_step = task.make_tiled_step(model, TileGrid(tile))
    generator, band_count = torch.Generator().manual_seed(0), trained.image_format.bands
    attempt_count = _QUERY_ATTEMPT_COUNT if target != "backbone" and has_queries(model) else 1

    def draw_images(batch: int, *size: int) -> torch.Tensor:
        return torch.randint(256, (batch, band_count, *size), generator=generator).byte().to(device)

    def compare_shapes(compare: Any, reference: Any) -> list[float]:
        check = functools.partial(compare, served, reference)
        return [
            verification.check_any_input(check, [draw_images(*shape) for _ in range(attempt_count)])
            for shape in shapes
        ]

    if target == "detection":
        fraction = min(compare_shapes(verification.compare_detections, model))
        verification.check_empty_results(served, draw_images(*shapes[1]))
        summary = f"reproduces {fraction:.0%} of PyTorch's detections"
    else:
        if target == "backbone":
            errors = compare_shapes(verification.compare_feature_maps, model.backbone)
        else:
            errors = compare_shapes(verification.compare_logits, test_step)
        summary = f"matches PyTorch to {max(errors):.1e}"
    return f"{summary} at {', '.join('x'.join(map(str, shape)) for shape in shapes)}"


def _build_metadata(trained: TrainedModel, target: str) -> dict[str, Any]:
    from ..deploy.detector import get_test_cfg

    model, tile = trained.model, trained.metadata.flags["tile"]
    settings = trained.config.model.get("data_preprocessor") or {}
    channels = "RGB" if settings.get("bgr_to_rgb") or settings.get("rgb_to_bgr") else "BGR"
    steps = remove_resize_transforms(trained.pipeline) if tile else trained.pipeline
    metadata = {
        "format_version": EXPORT_FORMAT_VERSION,
        "task": target,
        "classes": trained.output_labels.classes,
        "label_values": trained.output_labels.values,
        "by_color": trained.output_labels.by_color,
        "category_ids": trained.output_labels.category_ids,
        "threshold": trained.metadata.threshold,
        "preprocessing": {
            "bands": trained.image_format.bands,
            "channels": channels if trained.image_format.bands == 3 else "file order",
            "value_ranges": trained.image_format.ranges,
            # The last step only packs the model's inputs.
            "steps": [{key: step[key] for key in step if key != "_scope_"} for step in steps[:-1]],
            "mean": settings.get("mean") or [0.0],
            "std": settings.get("std") or [1.0],
            "pad_to_multiple_of": settings.get("pad_size_divisor", 1)
            if target == "backbone"
            else 1,
            "tile": tile,
        },
    }
    if target == "segmentation":
        metadata["align_corners"] = model.align_corners
    elif target == "detection":
        limits = get_test_cfg(model)
        metadata["nms"] = limits.get("nms")
        if hasattr(model, "panoptic_head"):
            metadata |= {"mask_region": "image", "mask_threshold": 0.0}
        elif model.with_mask:
            metadata |= {"mask_region": "box", "mask_threshold": limits.mask_thr_binary}
    return to_builtin_types(metadata)
