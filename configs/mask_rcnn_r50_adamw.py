# ResNet with Swin's recipe, so that only the backbone differs.
_base_ = ["mask_rcnn_swin_t.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="swin_dense.models.resnet.ResNet",
        depth=50,
        frozen_stages=1,
        init_cfg=dict(type="Pretrained", checkpoint="timm/resnet50.tv_in1k"),
    ),
    neck=dict(in_channels=[256, 512, 1024, 2048]),
)
