_base_ = ["cascade_mask_rcnn_swinv2_t_3x.py"]

model = dict(
    backbone=dict(arch="small", init_cfg=dict(checkpoint="timm/swinv2_small_window16_256.ms_in1k"))
)
