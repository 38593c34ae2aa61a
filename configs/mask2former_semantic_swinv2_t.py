_base_ = ["mask2former_semantic_swin_t.py", "_base_/swinv2_t.py"]

model = dict(backbone=_base_.swinv2_backbone)
# As the rest of the backbone, at a tenth of the learning rate.
spared = {name: dict(rule, lr_mult=0.1) for name, rule in _base_.swinv2_no_decay.items()}
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=spared))
del spared
