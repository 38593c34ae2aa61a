"""Whether int8 is worth offering: `python benchmarks/int8.py CHECKPOINT FILE.onnx DATA H W`.

Convolutions are quantized statically on training images, and matrix products dynamically.
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path

# As the commands do.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from onnxruntime import quantization
from tables import print_table
from whole_model import to_upstream_config

import swin_dense
from swin_dense.apis import exporting
from swin_dense.config.loading import use_default_scope
from swin_dense.config.options import ExportOptions
from swin_dense.datasets.reader import read_dataset
from swin_dense.deploy.serving import ServedModel
from swin_dense.utils.timing import time_interleaved


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images):
        self.images = iter(images)

    def get_next(self):
        return next(({"images": image.numpy()} for image in self.images), None)


def quantize_model(path, images):
    with tempfile.TemporaryDirectory() as directory:
        static_path, dynamic_path = Path(directory, "1.onnx"), Path(directory, "2.onnx")
        quantization.quantize_static(
            path,
            static_path,
            CalibrationReader(images),
            op_types_to_quantize=["Conv", "Relu"],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        quantization.quantize_dynamic(
            static_path, dynamic_path, ["MatMul", "Gemm"], per_channel=True
        )
        return dynamic_path.read_bytes()


def build_upstream_model(trained):
    model = MODELS.build(to_upstream_config(trained.config).model)
    model.load_state_dict(trained.model.state_dict())
    return model.eval()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "onnx", "data"):
        parser.add_argument(name)
    parser.add_argument("size", type=int, nargs=2, help="the size that is timed")
    args = parser.parse_args()
    predictor = swin_dense.Predictor(args.checkpoint)
    trained, images = predictor.trained, []
    for sample in read_dataset(args.data, trained.task.name).splits["train"][:8]:
        item = predictor.prepare(sample.image)[1]
        batch = predictor.model.data_preprocessor({key: [value] for key, value in item.items()})
        images.append(batch["inputs"])
    files = {"float32": Path(args.onnx).read_bytes(), "int8": quantize_model(args.onnx, images)}
    served_models = {
        f"ONNX Runtime, {precision}": ServedModel(file) for precision, file in files.items()
    }
    options = ExportOptions(args.checkpoint, out=args.onnx, data=args.data)
    metrics = {
        name: exporting.compute_metrics(options, served) for name, served in served_models.items()
    }

    image, size = F.interpolate(images[0], args.size, mode="bilinear"), tuple(args.size)
    meta = {"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)}
    sample = type(batch["data_samples"][0])
    with use_default_scope(trained.config):
        models = {"upstream PyTorch": build_upstream_model(trained), "swin_dense": trained.model}
        steps = {
            name: lambda model=model: model.predict(image, [sample(metainfo=meta)])
            for name, model in models.items()
        }
        steps |= {
            name: functools.partial(served.run, image) for name, served in served_models.items()
        }
        times = time_interleaved(steps, 3)
    rows = [[name, str(time), str(metrics.get(name, ""))] for name, time in times.items()]
    print_table(["", "ms", "score"], rows)


if __name__ == "__main__":
    main()
