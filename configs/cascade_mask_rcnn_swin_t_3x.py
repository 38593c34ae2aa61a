_base_ = ["mask_rcnn_swin_t_3x.py"]

# The paper's box heads are heavier than those of mmdet's cascade.
box_heads = [
    dict(
        type="swin_dense.heads.ConvFCBBoxHead",
        num_shared_convs=4,
        num_shared_fcs=1,
        in_channels=256,
        conv_out_channels=256,
        fc_out_channels=1024,
        norm_cfg=dict(type="SyncBN"),
        num_classes=80,
        reg_class_agnostic=False,
        reg_decoded_bbox=True,
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[shift, shift, scale, scale]),
        loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
    )
    for shift, scale in ((0.1, 0.2), (0.05, 0.1), (0.033, 0.067))
]
stage = _base_.model.train_cfg.rcnn
stages = []
for iou in (0.5, 0.6, 0.7):
    matching = dict(pos_iou_thr=iou, neg_iou_thr=iou, min_pos_iou=iou, match_low_quality=False)
    stages.append({**stage, "assigner": {**stage.assigner, **matching}})

_base_.model.roi_head.bbox_head = box_heads
_base_.model.train_cfg.rcnn = stages
model = dict(
    type="swin_dense.heads.CascadeRCNN",
    rpn_head=dict(loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9)),
    roi_head=dict(type="CascadeRoIHead", num_stages=3, stage_loss_weights=[1, 0.5, 0.25]),
    train_cfg=dict(rpn=dict(allowed_border=0), rpn_proposal=dict(max_per_img=2000)),
)
_base_.param_scheduler[0].end = 500
del box_heads, stage, stages, iou, matching
