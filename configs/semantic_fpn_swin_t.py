# UPerNet's Swin recipe, with the neck and head of Semantic FPN.
_base_ = ["upernet_swin_t.py", "_base_/fpn.py"]

model = dict(
    neck={**_base_.neck, **_base_.fast_neck, "num_outs": 4},
    decode_head=dict(
        _delete_=True,
        type="swin_dense.heads.FPNHead",
        in_channels=[256] * 4,
        in_index=[0, 1, 2, 3],
        feature_strides=[4, 8, 16, 32],
        channels=128,
        num_classes=150,
        norm_cfg=dict(type="SyncBN"),
    ),
    auxiliary_head=None,
)
