# Surface pressure on cars, with the authors' small model: 6 + 6 + 6 blocks and no coarsening.
_base_ = ["_base_/points.py"]

model = dict(
    type="swin_dense.points.PointModel",
    features="fourier",
    backbone=dict(
        type="swin_dense.points.Erwin",
        in_channels=64,
        widths=(64, 64),
        depths=(6, 6),
        heads=(8, 8),
        ball_sizes=(256, 256),
        strides=(1,),
        decoder_depths=(6,),
    ),
    # Training sets its mean and std from the data.
    point_head=dict(type="swin_dense.points.RegressionHead"),
)

train_dataloader = val_dataloader = test_dataloader = dict(dataset=dict(root="data/shapenet_car"))
default_hooks = dict(checkpoint=dict(save_best="mse", rule="less"))
