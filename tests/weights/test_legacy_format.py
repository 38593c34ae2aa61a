"""Checkpoints in PyTorch's non-zip format."""

import io
import os
import pickle
import pickletools
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from swin_dense import InputError
from swin_dense.weights.sources import read_checkpoint_file

PATH = Path("legacy.pth")
MAGIC_INDEX, VERSION_INDEX, SYSTEM_INDEX, CONTENT_INDEX, KEYS_INDEX, DATA_INDEX = range(6)
READERS = [read_checkpoint_file, lambda path: CheckpointLoader.load_checkpoint(str(path))]


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def save_sections(content):
    """Save `content` to PATH. Return the file's five pickles, and the storage data after them."""
    torch.save(content, PATH, _use_new_zipfile_serialization=False)
    data = PATH.read_bytes()
    stream, sections = io.BytesIO(data), []
    for _ in range(DATA_INDEX):
        start = stream.tell()
        list(pickletools.genops(stream))
        sections.append(data[start : stream.tell()])
    return [*sections, stream.read()]


@pytest.mark.parametrize("read", READERS, ids=["swin_dense", "mmengine"])
def test_legacy_checkpoint_keeps_values_views_and_training_state(read):
    weight = torch.randn(4, 6)
    expected = OrderedDict(
        weight=weight,
        view=weight.T[1::2, 1:],
        parameter=torch.nn.Parameter(torch.randn(3)),
        half=torch.randn(5).bfloat16(),
        count=torch.tensor(2**40),
        mask=torch.tensor([True, False]),
        empty=torch.zeros(0, 3),
    )
    expected._metadata = {"": {"version": 2}}
    save_sections({"state_dict": expected, "log": HistoryBuffer([1.5], [2]), "n": np.float64(3)})
    content = read(PATH)
    actual = content["state_dict"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    assert actual["view"].untyped_storage().data_ptr() == actual["weight"].data_ptr()
    assert actual._metadata == {"": {"version": 2}}
    assert (content["log"].current(), content["n"]) == (1.5, 3)


def test_legacy_checkpoint_from_gpu_follows_map_location():
    sections = save_sections(torch.arange(3.0))
    assert sections[CONTENT_INDEX].count(b"\x03\0\0\0cpu") == 1
    sections[CONTENT_INDEX] = sections[CONTENT_INDEX].replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:7")
    PATH.write_bytes(b"".join(sections))
    assert read_checkpoint_file(PATH).tolist() == [0, 1, 2]
    assert read_checkpoint_file(PATH, map_location="meta").is_meta


@pytest.mark.parametrize("index", range(DATA_INDEX))
def test_no_pickle_of_legacy_checkpoint_runs_code(index):
    sections = save_sections(torch.ones(3))
    sections[index] = pickle.dumps(DirectoryCreator(), protocol=2)
    PATH.write_bytes(b"".join(sections))
    # Without its header, the file is not recognized as a legacy checkpoint.
    message = "run code" if index > VERSION_INDEX else "(run code|not a readable checkpoint)"
    with pytest.raises(InputError, match=f"legacy.pth.*{message}"):
        read_checkpoint_file(PATH)
    with pytest.raises(pickle.UnpicklingError):
        CheckpointLoader.load_checkpoint(str(PATH))
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("index", "corrupt", "cause"),
    [
        (DATA_INDEX, lambda data: data[:-1], "does not have its 7 elements"),
        (DATA_INDEX, lambda data: b"\x06" + data[1:], "does not have its 7 elements"),
        (KEYS_INDEX, lambda _: pickle.dumps([], protocol=2), "keys differ"),
        # The first 7 is the storage's element count, and the second is the tensor's length.
        (CONTENT_INDEX, lambda data: data.replace(b"K\x07", b"J\0\0\0\x7f", 1), "than the file"),
        (CONTENT_INDEX, lambda data: data.replace(b"K\x07\x85", b"K\x63\x85"), "not resizable"),
    ],
    ids=["truncated", "wrong count", "missing storage", "oversized storage", "oversized tensor"],
)
def test_corrupt_legacy_checkpoint_is_refused(index, corrupt, cause):
    sections = save_sections(torch.ones(7))
    sections[index] = corrupt(sections[index])
    PATH.write_bytes(b"".join(sections))
    with pytest.raises(InputError, match=r"legacy\.pth is not a readable checkpoint") as caught:
        read_checkpoint_file(PATH)
    assert cause in str(caught.value.__cause__)
