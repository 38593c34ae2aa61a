"""A checkpoint's metadata is data, and cannot run code."""

import contextlib
import random
import sys
from pathlib import Path

import pytest
import torch

from swin_dense import InputError, Predictor, evaluate, train
from tests.helpers import ROOT, SEGMENTER


def iter_entries(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from iter_entries(item)


OPENED = []
sys.addaudithook(
    lambda event, details: (
        event == "open" and OPENED.append(str(details[0]))
        if "planted" in str(details[:1])
        else None
    )
)


@pytest.mark.parametrize("seed", range(30))
def test_stored_config_cannot_import_module_or_open_file(seed, shapes, monkeypatch, tmp_path):
    generator = random.Random(seed)
    for name in ("planted.py", "planted", "planted.npy", "nearest.py", "Resize.py"):
        Path(name).write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    content = torch.load(ROOT / f"tests/fixtures/{('mask_rcnn', 'upernet')[seed % 2]}_format_1.pth")
    metadata = content["meta"]["swin_dense"]
    config = metadata["config"]
    section = generator.choice(
        [config["model"], config["model"], config["test_dataloader"], metadata["flags"]]
    )
    owner, key = generator.choice(list(iter_entries(section)))
    value = generator.choice(["planted", "planted.Part", "planted.py", "planted.npy"])
    if seed % 3 == 0:
        owner, key = generator.choice(
            [(o, k) for o, k in iter_entries(config["model"]) if k == "type"]
        )
        value = generator.choice([value, "nearest", "Resize"])
    elif isinstance(owner, dict) and seed % 3 == 1:
        key = generator.choice(
            [
                "class_weight",
                "padding_mode",
                "conv_type",
                "_scope_",
                "teacher_config",
                "a'+open('ran','w')+'",
            ]
        )
    owner[key] = value
    torch.save(content, "shared.pth")
    OPENED.clear()
    for use in (Predictor, lambda path: evaluate(path, data=shapes)) if seed < 12 else [Predictor]:
        with contextlib.suppress(InputError):
            use("shared.pth")
    assert not OPENED and not Path("ran").exists() and "planted" not in sys.modules


def test_resume_validates_stored_flags(shapes):
    content = torch.load(ROOT / "tests/fixtures/upernet_format_1.pth")
    torch.save(content, "shared.pth")
    with pytest.raises(InputError, match="does not choose what is read"):
        train(SEGMENTER, resume="shared.pth")
    content["meta"]["swin_dense"]["flags"]["checkpoint_every"] = {"a' + code + 'b": 1}
    torch.save(content, "shared.pth")
    with pytest.raises(InputError, match="damaged"):
        train(SEGMENTER, resume="shared.pth", data=shapes)
