"""Writes docs/model-zoo.md from the configs."""

import contextlib
import sys
from pathlib import Path

from published import PUBLISHED, WITHOUT_A_CONFIG, Published
from tables import print_table

from swin_dense.benchmark.complexity import compute_complexity
from swin_dense.config.loading import list_packaged_configs, load_config
from swin_dense.tasks import get_task
from swin_dense.weights.model_zoo import PUBLISHED_MODELS

PAGE = Path(__file__).parents[1] / "docs/model-zoo.md"
SECTIONS = {
    "detection": ("COCO", (800, 1280), "box / mask AP"),
    "panoptic": ("COCO panoptic", (800, 1280), "PQ"),
    "segmentation": ("ADE20K", (512, 2048), "mIoU"),
}
INTRODUCTION = """\
# Model zoo

**Every score here is its authors', not ours:** we have not run these schedules. Scores are at one
scale unless marked. `python benchmarks/model_zoo.py` writes this page. The two point cloud configs
have [their own page](points.md).

## Published weights

Where a checkpoint is expected, these names mean their weights:

```sh
swin-dense predict mask_rcnn_swin_t_3x photo.jpg --out results
swin-dense test upernet_swin_t --data DIR
swin-dense train mask_rcnn_swin_t --load-from mask_rcnn_swin_t_3x --data DIR
```

A file is [downloaded](backbones.md#urls-and-the-cache) once. Its SHA-256 is checked where the table
has one: the digits in OpenMMLab's file names are not always a checksum. Offline, give the file
itself, with the config. The hub ids `openmmlab/upernet-swin-tiny` and `-small` work too, and so
does a directory of transformers' UPerNet with `--config`.

**The real files have not been tried.** The tests use files of the same layouts and metadata,
written by mmdet, mmsegmentation and transformers. The terms are those of the source's repository.
COCO and ADE20K have their own, and ADE20K's images are for non-commercial research and education.
"""
COUNTING = """\
Parameters and multiply-adds (GMACs) are counted here, [as `tools/benchmark.py` does](benchmark.md).
The published GMACs are from the Swin paper or its repository.
"""
NOTES = """\
## Where a config departs from its source

- The SwinV2 cascades and `upernet_swinv2_*_w16` have the SwinV2 paper's recipes, at window 16. The
  other SwinV2 configs are Swin's with the backbone changed, at window 8.
- PiT and BiT take PVT's recipe, Semantic FPN takes UPerNet's, and `dino_swin_t` takes ResNet-50's.
- The `mask_rcnn` 3x configs warm up for mmdet's 1000 steps, and the cascades for the paper's 500.
- `upernet_deit_s` makes its pyramid by bilinear resizing, where the paper has deconvolutions.
- The two ViTs keep the patch embedding's pretrained bias, which mmsegmentation drops: 384 and 768
  parameters more than its counts. Every other count that is published is matched exactly.
- The `_adamw` configs give ResNet Swin's recipe, so that a comparison is of backbones alone.
  `_v1b` is the ResNet with a 7x7 stem.
- `upernet_r50` and `upernet_r101` start from Gluon's ResNetV1c weights, and `upernet_vit_b` from
  the AugReg ViT with its own normalization. mmsegmentation's scores started from other files.
"""


def format_row(name, config, size):
    counts, published = compute_complexity(config, size), PUBLISHED.get(name, Published())
    print(name, counts, file=sys.stderr)
    source = config.model.backbone.init_cfg.checkpoint
    return [
        f"`{name}`",
        f"[{Path(source).name}]({source})" if "://" in source else f"`{source}`",
        f"{counts['params']:,}",
        f"{counts['gmacs']:.0f}",
        str(published.gmacs or ""),
        "above"
        if name in PUBLISHED_MODELS
        else published.score and f"{published.score} ({published.source})",
    ]


def main():
    configs = {name: load_config(name, {}) for name in list_packaged_configs()}
    tables = {
        task: [format_row(name, c, size) for name, c in configs.items() if get_task(c).name == task]
        for task, (_, size, _) in SECTIONS.items()
    }
    with PAGE.open("w", encoding="utf-8") as page, contextlib.redirect_stdout(page):
        print(INTRODUCTION)
        header = [
            "Name",
            "Classes",
            "Box / mask AP, PQ or mIoU",
            "Source",
            "SHA-256 begins",
            "Terms",
        ]
        print_table(
            header,
            [
                [
                    f"`{name}`",
                    m.dataset,
                    m.score,
                    f"[{m.source.name}]({m.url})",
                    m.sha256[:8],
                    m.source.terms,
                ]
                for name, m in PUBLISHED_MODELS.items()
            ],
        )
        for task, (dataset, (height, width), score) in SECTIONS.items():
            print(f"## {dataset}, counted at {height}x{width}\n")
            if task == "detection":
                print(COUNTING)
            header = ["Config", "Backbone weights", "Parameters", "GMACs", "Published GMACs"]
            print_table([*header, f"Published {score}"], tables[task])
        print(NOTES)
        print("## Published results without a config here\n")
        print("\n".join(f"- {line}" for line in WITHOUT_A_CONFIG))


if __name__ == "__main__":
    main()
