_base_ = ["mmseg::mask2former/mask2former_swin-l-in22k-384x384-pre_8xb2-160k_ade20k-640x640.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="large",
        window_size=12,
        drop_path_rate=0.3,
        init_cfg=dict(type="Pretrained", checkpoint="timm/swin_large_patch4_window12_384.ms_in22k"),
    ),
    decode_head=dict(pixel_decoder=dict(type="swin_dense.heads.MSDeformAttnPixelDecoder")),
)

custom_imports = dict(imports=["mmdet.models", "swin_dense"])
gpu_workers = 8
