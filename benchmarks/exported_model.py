"""Time an export against one of upstream modules: `python benchmarks/exported_model.py DIR`.

The first run writes the files to DIR, which takes some minutes, and later runs only time them.
OpenVINO is timed if installed; `pip install --no-deps openvino` leaves out its telemetry package.
The upstream file has the advantage of a fixed input size.
Both files of a detector share our box decoding and NMS, since mmdet's cannot be exported.
"""

import argparse
import functools
import importlib.util
import os
from pathlib import Path

# As the commands do.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import onnx
import torch
import torch.nn.functional as F
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS
from tables import print_table
from whole_model import TARGETS, to_upstream_config

import swin_dense
from swin_dense.benchmark.workload import Workload
from swin_dense.config.loading import load_config, use_default_scope
from swin_dense.deploy.detector import ExportableDetector
from swin_dense.deploy.operators import ONNX_TRANSLATIONS
from swin_dense.deploy.serving import ServedModel
from swin_dense.deploy.tracing import freeze_input
from swin_dense.deploy.winograd import rewrite_convolutions
from swin_dense.utils.timing import time_interleaved


class UpstreamSegmenter(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        logits = self.model.decode_head(self.model.extract_feat(images))
        return F.interpolate(logits, images.shape[2:], mode="bilinear")


def export_upstream_model(config, weights, images, path):
    with use_default_scope(config):
        model = revert_sync_batchnorm(MODELS.build(to_upstream_config(config).model))
    model.load_state_dict(weights)
    is_detector = hasattr(model, "roi_head")
    module = ExportableDetector(model) if is_detector else UpstreamSegmenter(model)
    inputs = {"images": images} | ({"min_score": torch.tensor(0.0)} if is_detector else {})
    graph = torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        input_names=list(inputs),
        custom_translation_table={
            operator: translation
            for operator, translation in ONNX_TRANSLATIONS.items()
            if operator.namespace != "aten"
        },
        verbose=False,
    ).model_proto
    if is_detector:
        freeze_input(graph, "min_score", 0.0)
    onnx.save(graph, path)


def write_files(name, images, directory):
    """Return the paths of the ONNX files, by their labels."""
    checkpoint, config_path = directory / f"{name}.pth", directory / f"{name}.py"
    labels = "upstream", "swin_dense", "winograd"
    files = {label: directory / f"{name}_{label}.onnx" for label in labels}
    # Without a score threshold, random weights fill all 100 slots of a detector.
    config = load_config(name, {"model.test_cfg.rcnn.score_thr": 0.0} if "rcnn" in name else {})
    if not checkpoint.exists():
        torch.save({"state_dict": Workload(config).model.state_dict()}, checkpoint)
        config.dump(config_path)
    if not files["swin_dense"].exists():
        swin_dense.export(checkpoint, config=config_path, out=files["swin_dense"])
        # As `--winograd`, without tracing again.
        rewrite_convolutions(graph := onnx.load(files["swin_dense"]))
        onnx.save(graph, files["winograd"])
    if not files["upstream"].exists():
        weights = torch.load(checkpoint)["state_dict"]
        export_upstream_model(config, weights, images, files["upstream"])
    return files


def compile_openvino_model(path):
    import openvino

    # Its default on some processors is bfloat16.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return openvino.Core().compile_model(path, "CPU", settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--configs", nargs="+", default=[target[0] for target in TARGETS])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    for name, size, *_ in (target for target in TARGETS if target[0] in args.configs):
        pixels = torch.randint(256, (3, *size), generator=torch.Generator().manual_seed(0)).byte()
        files = write_files(name, pixels[None].float(), args.directory)
        served = {label: ServedModel(path.read_bytes()) for label, path in files.items()}
        images = served["swin_dense"].normalize_images(pixels[None])
        steps = {
            f"ONNX Runtime, {label}": functools.partial(model.run, images)
            for label, model in served.items()
        }
        if importlib.util.find_spec("openvino"):
            for label, path in files.items():
                model = compile_openvino_model(path)
                steps[f"OpenVINO, {label}"] = functools.partial(model, images.numpy())
        # A detector's scores, or a segmenter's logits.
        outputs = {label: step() for label, step in steps.items()}
        values = {label: torch.as_tensor(x[min(len(x) - 1, 1)]) for label, x in outputs.items()}
        expected = values[baseline := "ONNX Runtime, upstream"]
        times = time_interleaved(steps, args.rounds, warm_up=0)
        rows = [
            [
                label,
                str(timing),
                f"{times[baseline].median / timing.median:.2f}",
                f"{(values[label] - expected).abs().max() / expected.abs().max():.0e}",
            ]
            for label, timing in times.items()
        ]
        print_table([f"{name} at {size[0]}x{size[1]}", "ms", "speed", "relative error"], rows)


if __name__ == "__main__":
    main()
