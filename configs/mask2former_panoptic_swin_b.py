_base_ = [
    "mmdet::mask2former/mask2former_swin-b-p4-w12-384_8xb2-lsj-50e_coco-panoptic.py",
    "_base_/fast.py",
]

model = dict(
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="base",
        window_size=12,
        drop_path_rate=0.3,
        init_cfg=dict(type="Pretrained", checkpoint="timm/swin_base_patch4_window12_384.ms_in1k"),
    ),
    panoptic_head=dict(pixel_decoder=dict(type="swin_dense.heads.MSDeformAttnPixelDecoder")),
)

# The published recipe trains in float32.
amp = False
