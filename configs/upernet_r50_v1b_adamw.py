# ResNet with Swin's recipe, so that only the backbone differs.
_base_ = ["upernet_swin_t.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="swin_dense.models.resnet.ResNet",
        depth=50,
        norm_cfg=dict(type="SyncBN"),
        norm_eval=False,
        init_cfg=dict(type="Pretrained", checkpoint="timm/resnet50.tv_in1k"),
    ),
    decode_head=dict(in_channels=[256, 512, 1024, 2048]),
    auxiliary_head=dict(in_channels=1024),
)
