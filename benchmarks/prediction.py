"""A directory through `swin-dense predict` and through OpenMMLab's inferencer, drawing and writing.

`python benchmarks/prediction.py CHECKPOINT DIR`, for a Swin-T checkpoint of swin_dense. The
inferencer gets the same weights in OpenMMLab's modules.
"""

import argparse
import os
import tempfile
from pathlib import Path

# As the commands do.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import torch
from mmdet.apis import DetInferencer
from mmengine import Config
from mmseg.apis import MMSegInferencer
from tables import print_table
from whole_model import to_upstream_config

from swin_dense import Predictor
from swin_dense.inference import batch, inputs
from swin_dense.utils.timing import Timing, time_interleaved


def raise_error(_, error):
    raise error


def compare_with_inferencer(predictor, checkpoint, directory, output_directory, rounds):
    files = inputs.find_inputs([directory], inputs.is_image)
    names = inputs.assign_output_names(files.paths, files.root)
    config = to_upstream_config(Config(torch.load(checkpoint)["meta"]["swin_dense"]["config"]))
    config.model.backbone.init_cfg = None
    if predictor.task.name == "detection":
        inferencer, options = (
            DetInferencer(config, checkpoint, palette="random", show_progress=False),
            {"no_save_pred": False},
        )
    else:
        inferencer, options = MMSegInferencer(config, checkpoint), {}

    def run_optimized():
        trained = predictor.trained
        writer = predictor.task.writer_class(
            trained.output_labels, output_directory, names, 0.3, trained.image_format.bands
        )
        with writer.open():
            batch.run_prediction_pipeline(files.paths, predictor, writer.write, raise_error)

    def run_upstream():
        inferencer(
            [str(path) for path in names], out_dir=str(output_directory / "upstream"), **options
        )

    times = time_interleaved(
        {"optimized": run_optimized, "upstream": run_upstream}, rounds
    ).values()
    optimized, upstream = (Timing(*(value / len(names) for value in timing)) for timing in times)
    header = ["ms for each image", "swin_dense", type(inferencer).__name__, "gain"]
    gain = f"{upstream.median / optimized.median:.2f}x"
    print_table(header, [[f"{len(names)} images", str(optimized), str(upstream), gain]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    predictor = Predictor(args.checkpoint)
    with tempfile.TemporaryDirectory() as output_directory:
        compare_with_inferencer(
            predictor, args.checkpoint, args.directory, Path(output_directory), args.rounds
        )


if __name__ == "__main__":
    main()
