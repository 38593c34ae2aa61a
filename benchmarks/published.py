"""What the authors report for each shipped config. `PUBLISHED_MODELS` has more scores."""

from typing import NamedTuple


class Published(NamedTuple):
    parameters: int | None = None  # exact, of the authors' model
    gmacs: int | None = None
    score: str = ""
    source: str = ""


SWIN, MMDET, MMSEG, PVT = "Swin authors", "mmdet", "mmsegmentation", "PVT authors"
PUBLISHED = {
    "mask_rcnn_r50": Published(44_396_336, None, "38.2 / 34.7", MMDET),
    "mask_rcnn_swin_t": Published(47_794_602, 267),
    "mask_rcnn_swin_t_3x": Published(47_794_602, 267),
    "mask_rcnn_swin_s_3x": Published(69_112_506, 359),
    "cascade_mask_rcnn_r50_3x": Published(82_231_538, 739, "46.3 / 40.1", SWIN),
    "cascade_mask_rcnn_swin_t_3x": Published(85_629_804, 745),
    "cascade_mask_rcnn_swin_s_3x": Published(106_947_708, 838),
    "cascade_mask_rcnn_swin_b_3x": Published(144_977_002, 982),
    "retinanet_r50": Published(37_968_692, None, "36.5", MMDET),
    "retinanet_swin_t": Published(38_458_606),
    "retinanet_pvt_s": Published(34_220_788, None, "40.4", PVT),
    "retinanet_pvtv2_b2": Published(35_099_828, None, "44.6", PVT),
    "upernet_r50": Published(66_516_108, None, "42.05", MMSEG),
    "upernet_r101": Published(85_508_236, 1029, "43.82", MMSEG),
    # timm's ViTs keep the patch embedding's pretrained bias, which mmsegmentation's leave out.
    "upernet_deit_s": Published(52_093_484 + 384, 1099, "44.0 at several scales", SWIN),
    "upernet_vit_b": Published(144_172_844 + 768, None, "46.75", MMSEG),
    "upernet_swin_t": Published(59_941_862, 945),
    "upernet_swin_s": Published(81_259_766, 1038),
    "upernet_swin_b": Published(121_279_716, 1188),
    "upernet_swin_l": Published(233_759_936),
    "semantic_fpn_swin_t": Published(31_893_840),
}

WITHOUT_A_CONFIG = (
    "Mask R-CNN Swin-T 1x with the authors' multi-scale recipe (43.7 / 39.8); ours is mmdet's.",
    "Mask R-CNN with ResNet-101, or ResNet-50 at 3x.",
    "Cascade Mask R-CNN with Swin-T at 1x, DeiT-S or ResNeXt-101, or with mmdet's lighter heads.",
    "HTC++ with Swin-B, Swin-L or SwinV2.",
    "Mask2Former with Swin-S or Swin-B on ADE20K. DINO at 36 epochs.",
    "MaskFormer with Swin-L (53.2 PQ), which runs from mmdet's config.",
    "RetinaNet with ResNet-101 or the other sizes of PVT and PVTv2.",
    "UPerNet at 640x640 crops, which the paper's ImageNet-22K Swin-B (51.6) and Swin-L (53.5) use.",
    "UPerNet with ImageNet-22K Swin-B or window 12, or with DeiT-S and a neck.",
    "Semantic FPN with ResNet or PVT.",
)
