# Faster equivalents of OpenMMLab's modules.
fast_neck = dict(type="swin_dense.heads.FPN")
fast_assigner = dict(assigner=dict(type="swin_dense.heads.MaxIoUAssigner"))
fast_sampling = dict(fast_assigner, sampler=dict(type="swin_dense.heads.RandomSampler"))
fast_mask_rcnn = dict(
    type="swin_dense.heads.MaskRCNN",
    data_preprocessor=dict(non_blocking=True),
    train_cfg=dict(rpn=fast_sampling, rcnn=fast_sampling),
    rpn_head=dict(type="swin_dense.heads.RPNHead"),
    roi_head=dict(
        bbox_roi_extractor=dict(type="swin_dense.heads.SingleRoIExtractor"),
        bbox_head=dict(type="swin_dense.heads.Shared2FCBBoxHead"),
        mask_roi_extractor=dict(type="swin_dense.heads.SingleRoIExtractor"),
        mask_head=dict(type="swin_dense.heads.FCNMaskHead"),
    ),
)
fast_retinanet = dict(
    type="swin_dense.heads.RetinaNet",
    neck=fast_neck,
    bbox_head=dict(
        type="swin_dense.heads.RetinaHead", loss_cls=dict(type="swin_dense.heads.FocalLoss")
    ),
    train_cfg=fast_assigner,
)
fast_upernet = dict(
    type="swin_dense.heads.EncoderDecoder",
    decode_head=dict(type="swin_dense.heads.UPerHead"),
    auxiliary_head=dict(type="swin_dense.heads.FCNHead"),
)

custom_imports = dict(imports=["swin_dense"])
# bfloat16 on a GPU that supports it, and float32 elsewhere.
amp = "auto"
# DataLoader workers per GPU, limited by the CPU count.
gpu_workers = 8
