_base_ = ["upernet_r50.py"]

model = dict(backbone=dict(depth=101, init_cfg=dict(checkpoint="timm/resnet101c.gluon_in1k")))
