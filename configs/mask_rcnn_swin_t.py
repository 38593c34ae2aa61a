_base_ = ["mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py", "_base_/fpn.py", "_base_/fast.py"]

model = dict(
    **_base_.fast_mask_rcnn,
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="tiny",
        drop_path_rate=0.2,
        init_cfg=dict(type="Pretrained", checkpoint="timm/swin_tiny_patch4_window7_224.ms_in1k"),
    ),
    neck={**_base_.neck, **_base_.fast_neck},
)
