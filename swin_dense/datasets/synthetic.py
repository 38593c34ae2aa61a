"""A generated dataset of discs, squares and triangles, for the demo and for tests."""

import json
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

# The number of corners, and the angle of the first.
SHAPES = {"disc": (24, 0.0), "square": (4, np.pi / 4), "triangle": (3, -np.pi / 2)}


def write_shapes_dataset(root: Path, train: int, val: int, size: int = 192, seed: int = 0) -> None:
    """Write `train` and `val` images of `size` pixels, with both COCO files and label masks."""
    random = np.random.default_rng(seed)
    categories = [{"id": label, "name": name} for label, name in enumerate(SHAPES, start=1)]
    for split, count in (("train", train), ("val", val)):
        for directory in ("images", "masks"):
            (root / directory / split).mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for index in range(count):
            name = f"{index:04d}.png"
            image, mask, polygons = _draw_scene(random, size)
            image.save(root / "images" / split / name)
            mask.save(root / "masks" / split / name)
            images.append({"id": index, "file_name": name, "width": size, "height": size})
            for label, polygon in polygons:
                corner = polygon.min(axis=0)
                annotations.append(
                    {
                        "image_id": index,
                        "category_id": label,
                        "bbox": [*corner, *(polygon.max(axis=0) - corner)],
                        "area": float(cv2.contourArea(polygon.astype(np.float32))),
                        "iscrowd": 0,
                        "segmentation": [polygon.ravel().tolist()],
                    }
                )
        numbered = [item | {"id": number} for number, item in enumerate(annotations, start=1)]
        content = {"images": images, "annotations": numbered, "categories": categories}
        (root / f"instances_{split}.json").write_text(json.dumps(content))
    (root / "classes.txt").write_text("\n".join(["background", *SHAPES]) + "\n")


def _draw_scene(
    random: np.random.Generator, size: int
) -> tuple[Image.Image, Image.Image, list[tuple[int, np.ndarray]]]:
    """Two to four shapes of random colors, each in its own quarter of a noisy background."""
    noise = random.integers(0, 110, (6, 6, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((size, size), Image.Resampling.BICUBIC)
    mask = Image.new("L", (size, size))
    polygons = []
    for quarter in random.permutation(4)[: random.integers(2, 5)]:
        label = int(random.integers(len(SHAPES))) + 1
        corners, start_angle = list(SHAPES.values())[label - 1]
        radius = random.uniform(0.14, 0.23) * size
        margin = size / 4 - radius
        center = (np.array(divmod(quarter, 2)) + 0.5) * size / 2 + random.uniform(
            -margin, margin, 2
        )
        angles = start_angle + random.uniform(-0.2, 0.2) + 2 * np.pi * np.arange(corners) / corners
        polygon = (center + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)).round(1)
        color = tuple(random.integers(120, 256, 3).tolist())
        ImageDraw.Draw(image).polygon(polygon.ravel().tolist(), fill=color)
        ImageDraw.Draw(mask).polygon(polygon.ravel().tolist(), fill=label)
        polygons.append((label, polygon))
    return image, mask, polygons
