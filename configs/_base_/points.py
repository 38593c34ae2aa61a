# The base of the point cloud configs. Each adds a model, a data root and pipelines.
default_scope = "mmengine"
custom_imports = dict(imports=["swin_dense.points"])

train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(
        type="swin_dense.datasets.point_cloud.PointCloudDataset", split="train", pipeline=[]
    ),
)
val_dataloader = test_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="swin_dense.datasets.point_cloud.PointCloudDataset", split="val", pipeline=[]
    ),
)
val_evaluator = test_evaluator = dict(type="swin_dense.evaluation.point_cloud.PointCloudMetric")

train_cfg = dict(type="IterBasedTrainLoop", max_iters=100_000, val_interval=2000)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="AdamW", lr=1e-3))
param_scheduler = [
    dict(type="CosineAnnealingLR", eta_min=5e-5, by_epoch=False, begin=0, end=100_000)
]
auto_scale_lr = dict(enable=False, base_batch_size=2)

default_hooks = dict(
    logger=dict(interval=50, log_metric_by_epoch=False),
    checkpoint=dict(interval=2000, by_epoch=False, max_keep_ckpts=3),
)
log_processor = dict(by_epoch=False)
