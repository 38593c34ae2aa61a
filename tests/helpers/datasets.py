"""Writes and edits generated datasets."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from swin_dense.datasets.validation.instances import encode_rle

CLASS_NAMES = ["bolt", "no", "wäsher"]


def generate_scenes(seed):
    """Yield each image's split, name, pixels, and its objects' labels and polygons."""
    random = np.random.default_rng(seed)
    for index in range(7):
        size = random.integers(50, 90, 2)
        pixels = random.integers(90, size=(*size[::-1], 3), dtype=np.uint8)
        objects = []
        for label in random.permutation(3)[: random.integers(2, 4)] if index else range(3):
            (x, y), (w, h) = random.integers(0, size - 30), random.integers(12, 30, 2)
            objects.append(
                (int(label), np.array([[x, y], [x + w, y + 2], [x + w, y + h], [x, y + h]]))
            )
            pixels[y : y + h, x : x + w, label] = 255
        yield "train" if index < 5 else "val", f"p{index}", pixels, objects


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, "utf-8")
    else:
        Image.fromarray(content).save(path)


def write_coco(root, scenes, masks):
    for split in ("train", "val"):
        images, annotations = [], []
        for _, name, pixels, objects in (scene for scene in scenes if scene[0] == split):
            write_file(root / split / f"{name}.png", pixels)
            images.append({"id": name, "file_name": f"{name}.png"})
            for label, points in objects:
                box = [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
                shape = {"bbox": box, "segmentation": [points.ravel().tolist()] * masks}
                annotations.append(
                    {"id": len(annotations), "image_id": name, "category_id": label + 1} | shape
                )
        categories = [{"id": n, "name": name} for n, name in enumerate(CLASS_NAMES, start=1)]
        write_file(
            root / f"{split}.json",
            json.dumps(dict(images=images, annotations=annotations, categories=categories)),
        )


def write_yolo(root, scenes, masks):
    write_file(
        root / "data.yaml",
        f"train: ../train/images\nval: ../valid/images\nnames: [{', '.join(CLASS_NAMES)}]",
    )
    for split, name, pixels, objects in scenes:
        directory, lines = root / split.replace("val", "valid"), []
        write_file(directory / f"images/{name}.png", pixels)
        for label, points in objects:
            points = points / pixels.shape[1::-1]
            box = [*(points.min(0) + points.max(0)) / 2, *np.ptp(points, axis=0)]
            lines.append(
                " ".join([str(label), *(f"{n:.6f}" for n in (points.ravel() if masks else box))])
            )
        write_file(directory / f"labels/{name}.txt", "\r\n".join(lines) + "\r\n\r\n")


def write_voc(root, scenes, masks):
    for _, name, pixels, objects in scenes:
        write_file(root / f"JPEGImages/{name}.png", pixels)
        text = "<annotation><filename>stale.jpg</filename>"
        for label, points in objects:
            corners = zip(
                ("xmin", "ymin", "xmax", "ymax"), [*points.min(0) + 1, *points.max(0)], strict=True
            )
            box = "".join(f"<{key}>{value}</{key}>" for key, value in corners)
            polygon = "".join(
                f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(points)
            )
            shape = f"<polygon>{polygon}</polygon>" if masks else f"<bndbox>{box}</bndbox>"
            text += f"<object><name>{CLASS_NAMES[label]}</name>{shape}</object>"
        write_file(root / f"Annotations/{name}.xml", text + "</annotation>")
    write_file(root / "ImageSets/Main/trainval.txt", "\n".join(scene[1] for scene in scenes))
    write_file(root / "ImageSets/Main/val.txt", "\n".join(s[1] for s in scenes if s[0] == "val"))


def write_labelme(root, scenes, masks):
    for split, name, pixels, objects in scenes:
        write_file(root / f"{split}/{name}.png", pixels)
        variant = "polygon" if masks else "rectangle"
        shapes = [
            dict(
                label=CLASS_NAMES[n], shape_type=variant, points=(p if masks else p[2::-2]).tolist()
            )
            for n, p in objects
        ]
        write_file(
            root / f"{split}/{name}.json", json.dumps({"shapes": shapes, "imagePath": "..\\x.png"})
        )


def paint_label_map(pixels, objects):
    labels = np.zeros(pixels.shape[:2], np.uint8)
    for label, points in objects:
        labels[rle.decode(encode_rle([points.ravel().tolist()], *labels.shape)) > 0] = label + 1
    return labels


def make_mask_writer(variant):
    def write(root, scenes, _):
        names = ["background", *CLASS_NAMES]
        for split, name, pixels, objects in scenes:
            labels = paint_label_map(pixels, objects)
            if variant == "camvid":
                paths = f"{split}/{name}.png", f"{split}annot/{name}.png"
                write_file(root / "classes.txt", "\n".join(names))
            elif variant == "masks":
                paths = f"images/{split}/{name}.png", f"masks/{split}/{name}.png"
                write_file(root / "classes.txt", "\n".join(names))
            elif variant == "semantic_yaml":
                paths = f"images/{split}/{name}.png", f"truth/{split}/{name}.png"
                labels, mapping = 2 * labels + 1, "{0: ignore_label, 1: 0, 3: 1, 5: 2, 7: 3}"
                splits = "train: images/train\nval: images/val\nmasks_dir: truth"
                write_file(
                    root / "data.yaml", f"{splits}\nnames: {names}\nlabel_mapping: {mapping}"
                )
            elif variant == "roboflow":
                paths = f"{split}/{name}.png", f"{split}/{name}_mask.png"
                rows = "".join(f"{n}, {name}\n" for n, name in enumerate(names))
                write_file(root / split / "_classes.csv", f"Pixel Value, Class\n{rows}")
            elif variant == "cityscapes":
                paths = (
                    f"imgsFine/leftImg8bit/{split}/{name}_leftImg8bit.png",
                    f"gtFine/{split}/{name}_gtFine_labelIds.png",
                )
                write_file(root / "label_colors.txt", "".join(f"1 2 3 {name}\n" for name in names))
            elif variant == "labelme_export":
                paths = f"{split}/{name}_json/img.png", f"{split}/{name}_json/label.png"
                order = [0, *(label + 1 for label, _ in objects)]
                labels = np.array(
                    [order.index(n) if n in order else 0 for n in range(4)], np.uint8
                )[labels]
                local_names = ["_background_", *(names[n] for n in order[1:])]
                write_file(root / f"{split}/{name}_json/label_names.txt", "\n".join(local_names))
            else:
                paths = f"JPEGImages/{name}.png", f"{variant}/{name}.png"
                write_file(root / f"SegmentationClassVisualization/{name}.jpg", pixels)
                write_file(root / "class_names.txt", "\n".join(names))
                write_file(root / "val.txt", "\n".join(s[1] for s in scenes if s[0] == "val"))
            write_file(root / paths[0], pixels)
            write_file(root / paths[1], labels)

    return write


OBJECT_WRITERS = {
    "coco": write_coco,
    "yolo": write_yolo,
    "voc": write_voc,
    "labelme": write_labelme,
}
MASK_WRITERS = {
    variant: make_mask_writer(variant)
    for variant in (
        "camvid",
        "masks",
        "semantic_yaml",
        "roboflow",
        "cityscapes",
        "labelme_export",
        "SegmentationClass",
        "SegmentationClassPNG",
    )
}


def write_datasets(writers, seed, masks=True):
    for name, write in writers.items():
        write(Path(name), list(generate_scenes(seed)), masks)
    return list(writers)


def edit_masks(root, change):
    for file in root.glob("masks/*/*.png"):
        Image.fromarray(np.uint8(change(np.array(Image.open(file))))).save(file)


YOLO_LABELS = "0 .3 .3 .2 .2\n1 .7 .7 .2 .2\n"
DATA_YAML = "train: images/train\nval: images/val\nnames: [nut, bolt]\n"
VOC_LABELS = (
    "<annotation><object><name>nut</name><bndbox><xmin>5</xmin><ymin>5</ymin><xmax>30</xmax>"
    "<ymax>30</ymax></bndbox></object></annotation>"
)
LABELME_CONTENT = {"shapes": [{"label": "nut", "points": [[5, 5], [40, 8], [30, 40]]}]}


def write_image(path, **save_options):
    """Write a 64x48 image whose pixels depend on `path`, so that no two are copies."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(list(str(path).encode())).integers(256, size=(48, 64, 3))
    Image.fromarray(np.uint8(pixels)).save(path, **save_options)


def write_pairs(image_pattern, label_pattern, labels, **counts):
    """Write `counts[split]` images and label files, at patterns with {split} and {n}."""
    for split, count in counts.items():
        for index in range(count):
            write_image(image_pattern.format(split=split, n=index))
            write_file(Path(label_pattern.format(split=split, n=index)), labels)


def write_yolo_boxes(root, labels=YOLO_LABELS, config=DATA_YAML, **counts):
    """Write a YOLO dataset, by default of 6 train and 3 val images."""
    patterns = f"{root}/images/{{split}}/{{n}}.jpg", f"{root}/labels/{{split}}/{{n}}.txt"
    write_pairs(*patterns, labels, **(counts or {"train": 6, "val": 3}))
    if config:
        write_file(Path(root, "data.yaml"), config)


def count_images(dataset):
    return {split: len(samples) for split, samples in dataset.splits.items()}
