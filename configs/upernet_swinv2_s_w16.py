_base_ = ["upernet_swinv2_t_w16.py"]

model = dict(
    backbone=dict(arch="small", init_cfg=dict(checkpoint="timm/swinv2_small_window16_256.ms_in1k"))
)
