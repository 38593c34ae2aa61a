_base_ = ["mask2former_panoptic_swin_b.py"]

model = dict(backbone=dict(init_cfg=dict(checkpoint="timm/swin_base_patch4_window12_384.ms_in22k")))
