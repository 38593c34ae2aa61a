_base_ = ["../../configs/mask2former_panoptic_swin_t.py"]

attention = dict(embed_dims=32, num_heads=2)
ffn = dict(embed_dims=32, feedforward_channels=32)
model = dict(
    backbone=dict(embed_dims=8, depths=(2, 1, 1, 1), num_heads=(1, 1, 2, 2), init_cfg=None),
    panoptic_head=dict(
        in_channels=[8, 16, 32, 64],
        feat_channels=32,
        out_channels=32,
        num_queries=10,
        positional_encoding=dict(num_feats=16),
        pixel_decoder=dict(
            norm_cfg=dict(num_groups=2),
            positional_encoding=dict(num_feats=16),
            encoder=dict(num_layers=1, layer_cfg=dict(self_attn_cfg=attention, ffn_cfg=ffn)),
        ),
        transformer_decoder=dict(
            num_layers=1,
            layer_cfg=dict(self_attn_cfg=attention, cross_attn_cfg=attention, ffn_cfg=ffn),
        ),
    ),
    train_cfg=dict(num_points=200),
    # With these thresholds, an untrained model predicts segments.
    test_cfg=dict(object_mask_thr=0.0, iou_thr=0.0, filter_low_score=False),
)
train_dataloader = val_dataloader = test_dataloader = dict(num_workers=0, persistent_workers=False)
