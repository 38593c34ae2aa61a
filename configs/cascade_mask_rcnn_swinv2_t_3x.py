# The SwinV2 paper's recipe.
_base_ = ["cascade_mask_rcnn_swin_t_3x.py", "_base_/swinv2_t.py"]

model = dict(backbone=_base_.swinv2_window16)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=_base_.swinv2_no_decay))
