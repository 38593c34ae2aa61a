"""The published whole models. Each has the name of the packaged config that builds it."""

from typing import NamedTuple

_COCO_PANOPTIC = "COCO panoptic"


class Publisher(NamedTuple):
    name: str
    terms: str  # the repository's license; the training data has its own
    base_url: str


class PublishedModel(NamedTuple):
    source: Publisher
    file: str
    dataset: str
    score: str  # as reported by the publisher
    # Only where a digest of the file itself is on record. The digits in OpenMMLab's file names
    # are not always a prefix of it.
    sha256: str = ""

    @property
    def url(self) -> str:
        return f"{self.source.base_url}/{self.file}.pth"

    @property
    def classes(self) -> list[str]:
        if self.dataset == "COCO":
            from mmdet.datasets import CocoDataset

            return list(CocoDataset.METAINFO["classes"])
        if self.dataset == _COCO_PANOPTIC:
            from mmdet.datasets import CocoPanopticDataset

            return list(CocoPanopticDataset.METAINFO["classes"])
        from mmseg.datasets import ADE20KDataset

        return list(ADE20KDataset.METAINFO["classes"])


_MMDET = Publisher("mmdet", "Apache-2.0", "https://download.openmmlab.com/mmdetection")
_MMSEG = Publisher(
    "mmsegmentation", "Apache-2.0", "https://download.openmmlab.com/mmsegmentation/v0.5"
)
_AUTHORS = Publisher(
    "Swin authors",
    "Apache-2.0",
    "https://github.com/SwinTransformer/storage/releases/download/v1.0.2",
)


def _define_model(
    source: Publisher, directory: str, run: str, suffix: str, score: str, sha256: str = ""
) -> PublishedModel:
    dataset = "COCO" if source is _MMDET else "ADE20K"
    return PublishedModel(source, f"{directory}/{run}/{run}_{suffix}", dataset, score, sha256)


def _define_cascade(size: str, score: str) -> PublishedModel:
    return PublishedModel(_AUTHORS, f"cascade_mask_rcnn_swin_{size}_patch4_window7", "COCO", score)


def _define_panoptic(backbone: str, schedule: str, suffix: str, score: str) -> PublishedModel:
    run = f"mask2former_swin-{backbone}_{schedule}_coco-panoptic"
    model = _define_model(_MMDET, "v3.0/mask2former", run, suffix, score)
    return model._replace(dataset=_COCO_PANOPTIC)


_UPERNET = "upernet_swin_{}_patch4_window7_512x512_160k_ade20k_pretrain_224x224_1K".format
PUBLISHED_MODELS = {
    "mask_rcnn_swin_t": _define_model(
        _MMDET,
        "v2.0/swin",
        "mask_rcnn_swin-t-p4-w7_fpn_1x_coco",
        "20210902_120937-9d6b7cfa",
        "42.7 / 39.3",
        "9d6b7cfaa4aad52ef559611bea454f01d6f1f17c82a1abfac0d71631a193a291",
    ),
    "mask_rcnn_swin_t_3x": _define_model(
        _MMDET,
        "v2.0/swin",
        "mask_rcnn_swin-t-p4-w7_fpn_ms-crop-3x_coco",
        "20210906_131725-bacf6f7b",
        "46.0 / 41.6",
    ),
    "mask_rcnn_swin_s_3x": _define_model(
        _MMDET,
        "v2.0/swin",
        "mask_rcnn_swin-s-p4-w7_fpn_fp16_ms-crop-3x_coco",
        "20210903_104808-b92c91f1",
        "48.2 / 43.2",
    ),
    "cascade_mask_rcnn_swin_t_3x": _define_cascade("tiny", "50.4 / 43.7"),
    "cascade_mask_rcnn_swin_s_3x": _define_cascade("small", "51.9 / 45.0"),
    "cascade_mask_rcnn_swin_b_3x": _define_cascade("base", "51.9 / 45.0"),
    "mask2former_swin_t": _define_model(
        _MMDET,
        "v3.0/mask2former",
        "mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco",
        "20220508_091649-01b0f990",
        "47.7 / 44.7",
    ),
    "mask2former_swin_s": _define_model(
        _MMDET,
        "v3.0/mask2former",
        "mask2former_swin-s-p4-w7-224_8xb2-lsj-50e_coco",
        "20220504_001756-c9d0c4f2",
        "49.3 / 46.1",
    ),
    "mask2former_panoptic_swin_t": _define_panoptic(
        "t-p4-w7-224", "8xb2-lsj-50e", "20220326_224553-3ec9e0ae", "53.4"
    ),
    "mask2former_panoptic_swin_s": _define_panoptic(
        "s-p4-w7-224", "8xb2-lsj-50e", "20220329_225200-4a16ded7", "54.5"
    ),
    "mask2former_panoptic_swin_b": _define_panoptic(
        "b-p4-w12-384", "8xb2-lsj-50e", "20220331_002244-8a651d82", "55.1"
    ),
    "mask2former_panoptic_swin_b_22k": _define_panoptic(
        "b-p4-w12-384-in21k", "8xb2-lsj-50e", "20220329_230021-05ec7315", "56.3"
    ),
    "mask2former_panoptic_swin_l": _define_panoptic(
        "l-p4-w12-384-in21k", "16xb1-lsj-100e", "20220407_104949-82f8d28d", "57.6"
    ),
    "dino_swin_l": _define_model(
        _MMDET, "v3.0/dino", "dino-5scale_swin-l_8xb2-12e_coco", "20230228_072924-a654145f", "57.2"
    ),
    "upernet_swin_t": _define_model(
        _MMSEG,
        "swin",
        _UPERNET("tiny"),
        "20210531_112542-e380ad3e",
        "44.41",
        "e380ad3e5d94060d89e4b62b5d393cdcc7f1f3406b1d46bcab547d3c276b6064",
    ),
    "upernet_swin_s": _define_model(
        _MMSEG, "swin", _UPERNET("small"), "20210526_192015-ee2fff1c", "47.72"
    ),
    "upernet_swin_b": _define_model(
        _MMSEG, "swin", _UPERNET("base"), "20210526_192340-593b0e13", "47.99"
    ),
    "mask2former_semantic_swin_t": _define_model(
        _MMSEG,
        "mask2former",
        "mask2former_swin-t_8xb2-160k_ade20k-512x512",
        "20221203_234230-7d64e5dd",
        "48.66",
    ),
    "mask2former_semantic_swin_l": _define_model(
        _MMSEG,
        "mask2former",
        "mask2former_swin-l-in22k-384x384-pre_8xb2-160k_ade20k-640x640",
        "20221203_235933-7120c214",
        "56.01",
    ),
}
# The same models in transformers' layout, on the Hugging Face hub.
_HUB_CONFIG_NAMES = {
    f"openmmlab/upernet-swin-{size}": f"upernet_swin_{size[0]}" for size in ("tiny", "small")
}


def get_config_name(source: str) -> str | None:
    """Return the packaged config's name for a published model's name or hub id, else None."""
    return source if source in PUBLISHED_MODELS else _HUB_CONFIG_NAMES.get(source)
