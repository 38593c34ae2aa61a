_base_ = ["mmdet::swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py", "_base_/fast.py"]

model = dict(
    **_base_.fast_retinanet,
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="tiny",
        out_indices=(1, 2, 3),
        drop_path_rate=0.2,
        init_cfg=dict(type="Pretrained", checkpoint="timm/swin_tiny_patch4_window7_224.ms_in1k"),
    ),
)

# Compiled mmcv has no bfloat16 focal loss.
amp = False
