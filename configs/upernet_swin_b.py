_base_ = ["upernet_swin_t.py"]

model = dict(
    backbone=dict(
        arch="base", init_cfg=dict(checkpoint="timm/swin_base_patch4_window7_224.ms_in1k")
    ),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
    auxiliary_head=dict(in_channels=512),
)
