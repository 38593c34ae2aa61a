_base_ = ["mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", "_base_/fast.py"]

model = dict(
    **_base_.fast_mask_rcnn,
    backbone=dict(
        type="swin_dense.models.resnet.ResNet",
        init_cfg=dict(type="Pretrained", checkpoint="timm/resnet50.tv_in1k"),
    ),
    neck=_base_.fast_neck,
)
