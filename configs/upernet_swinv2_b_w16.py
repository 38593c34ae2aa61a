_base_ = ["upernet_swinv2_t_w16.py"]

model = dict(
    backbone=dict(arch="base", init_cfg=dict(checkpoint="timm/swinv2_base_window16_256.ms_in1k")),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
    auxiliary_head=dict(in_channels=512),
)
