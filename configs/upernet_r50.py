_base_ = ["mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py", "_base_/fast.py"]

# ResNetV1c: its stem of three convolutions needs weights that have one.
model = dict(
    **_base_.fast_upernet,
    pretrained=None,
    backbone=dict(
        _delete_=True,
        type="swin_dense.models.resnet.ResNet",
        depth=50,
        deep_stem=True,
        norm_cfg=dict(type="SyncBN"),
        norm_eval=False,
        init_cfg=dict(type="Pretrained", checkpoint="timm/resnet50c.gluon_in1k"),
    ),
)

# The total batch size that the learning rate and the schedule assume.
auto_scale_lr = dict(enable=False, base_batch_size=16)
