_base_ = ["mmseg::mask2former/mask2former_swin-t_8xb2-160k_ade20k-512x512.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="tiny",
        drop_path_rate=0.3,
        init_cfg=dict(type="Pretrained", checkpoint="timm/swin_tiny_patch4_window7_224.ms_in1k"),
    ),
    decode_head=dict(pixel_decoder=dict(type="swin_dense.heads.MSDeformAttnPixelDecoder")),
)

custom_imports = dict(imports=["mmdet.models", "swin_dense"])
gpu_workers = 8
