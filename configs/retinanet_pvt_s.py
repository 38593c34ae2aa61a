_base_ = ["mmdet::pvt/retinanet_pvt-s_fpn_1x_coco.py", "_base_/fast.py"]

model = dict(
    **_base_.fast_retinanet,
    backbone=dict(
        _delete_=True,
        type="PyramidBackbone",
        network=dict(type="mmdet.PyramidVisionTransformer", num_layers=[3, 4, 6, 3]),
        init_cfg=dict(
            type="Pretrained",
            checkpoint="https://github.com/whai362/PVT/releases/download/v2/pvt_small.pth",
        ),
    ),
)

# Compiled mmcv has no bfloat16 focal loss.
amp = False
