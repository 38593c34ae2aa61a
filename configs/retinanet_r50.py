_base_ = ["mmdet::retinanet/retinanet_r50_fpn_1x_coco.py", "_base_/fast.py"]

model = dict(
    **_base_.fast_retinanet,
    backbone=dict(
        type="swin_dense.models.resnet.ResNet",
        init_cfg=dict(type="Pretrained", checkpoint="timm/resnet50.tv_in1k"),
    ),
)

# Compiled mmcv has no bfloat16 focal loss.
amp = False
