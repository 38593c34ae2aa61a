# The four-level recipe of DINO's ResNet-50, which Swin-T matches in size.
_base_ = ["mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py", "_base_/fast.py"]

model = dict(
    type="swin_dense.heads.DINO",
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="tiny",
        out_indices=(1, 2, 3),
        drop_path_rate=0.2,
        init_cfg=dict(type="Pretrained", checkpoint="timm/swin_tiny_patch4_window7_224.ms_in1k"),
    ),
    neck=dict(in_channels=[192, 384, 768]),
)

# The published recipe trains in float32.
amp = False
