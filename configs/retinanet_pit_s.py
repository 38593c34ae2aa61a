_base_ = ["retinanet_pvt_s.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="PyramidBackbone",
        network="pit_s_224.in1k",
        strides=(8, 16, 32),
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="timm/pit_s_224.in1k"),
    ),
    neck=dict(in_channels=[144, 288, 576], start_level=0),
)
