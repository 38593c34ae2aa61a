_base_ = ["retinanet_pvt_s.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="PyramidBackbone",
        network="resnetv2_50x1_bit.goog_in21k_ft_in1k",
        strides=(8, 16, 32),
        init_cfg=dict(type="Pretrained", checkpoint="timm/resnetv2_50x1_bit.goog_in21k_ft_in1k"),
    ),
    neck=dict(in_channels=[512, 1024, 2048], start_level=0),
    data_preprocessor=dict(mean=[127.5] * 3, std=[127.5] * 3),
)
