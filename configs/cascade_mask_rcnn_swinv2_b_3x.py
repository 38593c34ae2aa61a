_base_ = ["cascade_mask_rcnn_swinv2_t_3x.py"]

model = dict(
    backbone=dict(
        arch="base",
        drop_path_rate=0.3,
        init_cfg=dict(checkpoint="timm/swinv2_base_window16_256.ms_in1k"),
    ),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)
