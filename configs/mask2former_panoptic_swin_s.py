_base_ = [
    "mmdet::mask2former/mask2former_swin-s-p4-w7-224_8xb2-lsj-50e_coco-panoptic.py",
    "_base_/fast.py",
]

model = dict(
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="small",
        drop_path_rate=0.3,
        init_cfg=dict(type="Pretrained", checkpoint="timm/swin_small_patch4_window7_224.ms_in1k"),
    ),
    panoptic_head=dict(pixel_decoder=dict(type="swin_dense.heads.MSDeformAttnPixelDecoder")),
)

# The published recipe trains in float32.
amp = False
