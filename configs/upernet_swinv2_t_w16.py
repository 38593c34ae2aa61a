# The SwinV2 paper's recipe.
_base_ = ["upernet_swinv2_t.py"]

model = dict(backbone=_base_.swinv2_window16)
optim_wrapper = dict(
    constructor="SwinLayerDecayConstructor",
    optimizer=dict(lr=4e-5),
    paramwise_cfg=dict(decay_rate=0.95),
)
