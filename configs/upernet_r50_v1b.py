# UPerNet on the ResNet-50 with a 7x7 stem, from torchvision's weights.
_base_ = ["upernet_r50.py"]

model = dict(backbone=dict(deep_stem=False, init_cfg=dict(checkpoint="timm/resnet50.tv_in1k")))
