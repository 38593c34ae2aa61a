_base_ = ["mmdet::dino/dino-5scale_swin-l_8xb2-12e_coco.py", "_base_/fast.py"]

model = dict(
    type="swin_dense.heads.DINO",
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="large",
        window_size=12,
        drop_path_rate=0.2,
        with_cp=True,
        init_cfg=dict(type="Pretrained", checkpoint="timm/swin_large_patch4_window12_384.ms_in22k"),
    ),
)

# The published recipe trains in float32.
amp = False
