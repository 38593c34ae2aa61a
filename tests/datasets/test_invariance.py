"""Seeded property tests: what does not describe a dataset does not change how it is read."""

import json
import random
import shutil
from pathlib import Path

import pytest

from swin_dense.datasets.file_index import list_files
from swin_dense.datasets.reader import read_dataset
from tests.helpers.datasets import (
    LABELME_CONTENT,
    MASK_WRITERS,
    OBJECT_WRITERS,
    VOC_LABELS,
    generate_scenes,
    write_file,
    write_image,
)

WRITERS = OBJECT_WRITERS | MASK_WRITERS
WORDS = (
    *("test tubes", "train_station", "load_test", "validation rig", "Val d'Isère", "contest"),
    *("train", "val", "test", "images", "masks", "labels", "annotations", "data", "v1.2", "é"),
)
for_each_format = pytest.mark.parametrize("name", WRITERS)
for_each_seed = pytest.mark.parametrize("seed", range(3))


def write_dataset(root, name, seed, subdirectory=""):
    """Write a dataset, with every other sample in `subdirectory` of its usual directory."""
    scenes = [
        (split, f"{subdirectory}/{stem}" if subdirectory and index % 2 else stem, *rest)
        for index, (split, stem, *rest) in enumerate(generate_scenes(seed))
    ]
    WRITERS[name](Path(root), scenes, True)
    return root


def summarize(root):
    dataset = read_dataset(root)
    listed = list_files(dataset.root)
    paths = set(map(listed.get_path, listed.images + listed.other_files))
    skipped = {
        listed.get_path(n) for names in dataset.group_skipped_files().values() for n in names
    }
    assert skipped == paths - dataset.get_used_files()
    splits = {
        split: sorted(
            (s.fingerprint, dict(s.counts), [(i.name, i.box) for i in s.instances]) for s in samples
        )
        for split, samples in dataset.splits.items()
    }
    assert [len(samples) for samples in splits.values()] == [5, 2]
    return dataset.task, dataset.classes, splits


@for_each_format
@for_each_seed
def test_read_dataset_is_invariant_to_directory_names(name, seed):
    expected = summarize(write_dataset("plain", name, seed))
    for index, word in enumerate(WORDS[seed::3]):
        assert summarize(write_dataset(f"set{index}", name, seed, word)) == expected, word


@for_each_format
@for_each_seed
def test_read_dataset_is_invariant_to_nesting(name, seed):
    expected = summarize(write_dataset("plain", name, seed))
    for index, word in enumerate(WORDS[seed::3]):
        shutil.copytree("plain", f"outer{index}/{word}")
        write_file(Path(f"outer{index}/README.txt"), "Exported on Monday.")
        assert summarize(f"outer{index}") == expected, word


@for_each_format
@for_each_seed
def test_read_dataset_is_invariant_to_stray_files(name, seed):
    expected, generator = summarize(write_dataset("data", name, seed)), random.Random(seed)
    image = Path(generator.choice(read_dataset("data").samples).image)
    directories = sorted(path for path in Path("data").rglob("*") if path.is_dir())
    strays = {
        "notes.txt": "Labeled in May.",
        "test.txt": "does the camera work",
        "settings.json": json.dumps({"info": {"version": 2}}),
        "broken.json": "{'zoom'",
        "project.xml": "<project",
        "hyp.yaml": "lr0: 0.01",
        "orphan.xml": VOC_LABELS,
        "orphan.txt": "0 .5 .5 .2 .2",
        "orphan.json": json.dumps(LABELME_CONTENT),
        "labels.cache": "x",
    }
    for file_name, content in strays.items():
        write_file(generator.choice([Path("data"), *directories]) / file_name, content)
    write_image("data/docs/diagram.png")
    suffix = ".json" if name == "voc" else ".xml"
    write_file(image.with_suffix(suffix), strays[f"orphan{suffix}"])
    assert summarize("data") == expected
    skipped = str(read_dataset("data").build_report()["skipped"])
    assert all(file_name in skipped for file_name in strays)


@pytest.mark.parametrize("name", ["coco", "labelme", "masks"])
def test_hold_out_is_invariant_to_directory_names(name):
    held_out = []
    for root in ("a", "b/nested"):
        scenes = [("train", f"{root[0] * 3}/{s[1]}", *s[2:]) for s in generate_scenes(0)]
        WRITERS[name](Path(root), scenes, True)
        Path(root, "val.json").unlink(missing_ok=True)
        held_out.append([sample.fingerprint for sample in read_dataset(root[0]).splits["val"]])
    assert held_out[0] == held_out[1] and len(held_out[0]) == 1
