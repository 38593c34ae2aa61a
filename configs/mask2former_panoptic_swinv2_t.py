_base_ = ["mask2former_panoptic_swin_t.py", "_base_/swinv2_t.py"]

model = dict(backbone=_base_.swinv2_backbone)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=_base_.swinv2_no_decay_tenth_lr))
