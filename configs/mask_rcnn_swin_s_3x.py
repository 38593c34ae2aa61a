_base_ = ["mask_rcnn_swin_t_3x.py"]

model = dict(
    backbone=dict(
        arch="small", init_cfg=dict(checkpoint="timm/swin_small_patch4_window7_224.ms_in1k")
    )
)
