# LiDAR segmentation from coordinates alone. Erwin's authors publish no recipe for this task.
_base_ = ["_base_/points.py"]

classes = """car bicycle motorcycle truck other-vehicle person bicyclist motorcyclist road parking
    sidewalk other-ground building fence vegetation trunk terrain pole traffic-sign""".split()  # noqa: SIM905

model = dict(
    type="swin_dense.points.PointModel",
    features="height",
    backbone=dict(
        type="swin_dense.points.Erwin",
        in_channels=1,
        widths=(32, 64, 128, 256),
        depths=(2, 2, 2, 2),
        heads=(2, 4, 8, 16),
        ball_sizes=(64, 64, 64, 64),
        strides=(4, 4, 4),
        decoder_depths=(2, 2, 2),
    ),
    point_head=dict(type="swin_dense.points.SegmentationHead", num_classes=len(classes)),
)

scans = dict(root="data/semantickitti", metainfo=dict(classes=classes))
centre = dict(type="swin_dense.datasets.transforms.point_cloud.CenterPoints")
augment = [
    dict(type="swin_dense.datasets.transforms.point_cloud.RandomSphereCrop", max_points=16384),
    dict(type="swin_dense.datasets.transforms.point_cloud.RandomRotateFlip"),
]
train_dataloader = dict(dataset=dict(**scans, pipeline=[centre, *augment]))
val_dataloader = test_dataloader = dict(dataset=dict(**scans, pipeline=[centre]))
