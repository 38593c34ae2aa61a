_base_ = [
    "mmdet::mask2former/mask2former_swin-l-p4-w12-384-in21k_16xb1-lsj-100e_coco-panoptic.py",
    "_base_/fast.py",
]

model = dict(
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="large",
        window_size=12,
        drop_path_rate=0.3,
        init_cfg=dict(type="Pretrained", checkpoint="timm/swin_large_patch4_window12_384.ms_in22k"),
    ),
    panoptic_head=dict(pixel_decoder=dict(type="swin_dense.heads.MSDeformAttnPixelDecoder")),
)

# The published recipe trains in float32.
amp = False
