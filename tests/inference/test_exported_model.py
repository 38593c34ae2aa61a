"""`Predictor` with ONNX files that are written by hand. tests/deploy covers exported ones."""

import json
from pathlib import Path

import numpy as np
import pytest

from swin_dense import InputError, Predictor

onnx = pytest.importorskip("onnx")

PREPROCESSING = {
    "bands": 3,
    "channels": "RGB",
    "value_ranges": {},
    "steps": [{"type": "Resize", "scale": [32, 16], "keep_ratio": True}],
    "mean": [0, 100, 0],
    "std": [1, 1, 1],
    "tile": None,
}
METADATA = {
    "format_version": 1,
    "task": "segmentation",
    "classes": ["red", "green", "blue"],
    "label_values": [0, 1, 2],
    "by_color": False,
    "category_ids": [1, 2, 3],
    "threshold": None,
    "align_corners": False,
    "preprocessing": PREPROCESSING,
}


def write_identity_model(metadata):
    """Write a segmenter whose logits are its normalized input."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]> '
        "identity (float[b, 3, h, w] images) => (float[b, 3, h, w] logits) "
        "{ logits = Identity(images) }"
    )
    entries = {key: json.dumps(value) for key, value in metadata.items()}
    onnx.helper.set_model_props(model, entries | {"author": "not JSON"})
    onnx.save(model, "model.onnx")
    return "model.onnx"


def test_predictor_applies_the_preprocessing_of_the_file():
    image = np.zeros((64, 128, 3), np.uint8)
    image[:, :64], image[:, 64:] = (90, 150, 0), (0, 150, 90)
    predictor = Predictor(write_identity_model(METADATA))
    assert predictor.prepare(image)[1]["inputs"].shape == (3, 16, 32)
    labels = predictor(image).labels
    assert (labels[:, :60] == 0).all() and (labels[:, 68:] == 2).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": None}, "format_version=None"),
        ({"format_version": 2}, "format_version=2"),
        ({"task": "backbone"}, "without --backbone-only"),
        ({"classes": 3}, "metadata in model.onnx is damaged"),
        ({"preprocessing": PREPROCESSING | {"mean": None}}, "metadata in model.onnx is damaged"),
        ({"preprocessing": PREPROCESSING | {"steps": [{"type": "own.Step"}]}}, "--config"),
    ],
)
def test_predictor_rejects_unusable_metadata(changes, message):
    with pytest.raises(InputError, match=message):
        Predictor(write_identity_model(METADATA | changes))


def test_other_commands_ask_for_the_checkpoint(cli):
    assert "only predict runs" in cli("test", write_identity_model(METADATA), status=2)


def test_predictor_rejects_missing_and_truncated_files():
    with pytest.raises(InputError, match=r"model\.onnx is not a file"):
        Predictor("model.onnx")
    path = Path(write_identity_model(METADATA))
    for length in (40, 0):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(InputError, match=r"model\.onnx is not a readable ONNX file"):
            Predictor(path)
