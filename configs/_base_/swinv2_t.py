# Overrides that change a Swin-T config to SwinV2-T.
swinv2_backbone = dict(
    type="SwinV2Backbone",
    init_cfg=dict(type="Pretrained", checkpoint="timm/swinv2_tiny_window8_256.ms_in1k"),
)
swinv2_no_decay = dict(cpb_mlp=dict(decay_mult=0.0), logit_scale=dict(decay_mult=0.0))
# For recipes that train the backbone at a tenth of the learning rate.
# The longest key applies, so each must be longer than the recipe's "backbone".
swinv2_no_decay_tenth_lr = {
    "w_msa.cpb_mlp": dict(decay_mult=0.0, lr_mult=0.1),
    "logit_scale": dict(decay_mult=0.0, lr_mult=0.1),
}
swinv2_window16 = dict(
    type="SwinV2Backbone",
    window_size=16,
    init_cfg=dict(type="Pretrained", checkpoint="timm/swinv2_tiny_window16_256.ms_in1k"),
)
