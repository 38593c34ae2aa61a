_base_ = ["../../configs/upernet_swinv2_t.py"]

model = dict(
    backbone=dict(embed_dims=4, depths=(2, 1, 1, 1), num_heads=(1, 1, 2, 2), init_cfg=None),
    decode_head=dict(in_channels=[4, 8, 16, 32], channels=8),
    auxiliary_head=dict(in_channels=16, channels=8),
)
train_dataloader = val_dataloader = test_dataloader = dict(num_workers=0, persistent_workers=False)
