_base_ = ["mask_rcnn_swinv2_t.py"]

model = dict(
    backbone=dict(arch="small", init_cfg=dict(checkpoint="timm/swinv2_small_window8_256.ms_in1k"))
)
