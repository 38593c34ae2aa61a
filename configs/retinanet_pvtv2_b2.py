_base_ = ["retinanet_pvt_s.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="PyramidBackbone",
        network="pvt_v2_b2.in1k",
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="timm/pvt_v2_b2.in1k"),
    )
)
