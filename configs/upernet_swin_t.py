_base_ = [
    "mmseg::swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py",
    "_base_/fast.py",
]

model = dict(
    **_base_.fast_upernet,
    backbone=dict(
        _delete_=True,
        type="SwinBackbone",
        arch="tiny",
        drop_path_rate=0.3,
        init_cfg=dict(type="Pretrained", checkpoint="timm/swin_tiny_patch4_window7_224.ms_in1k"),
    ),
)

# The total batch size that the learning rate and the schedule assume.
auto_scale_lr = dict(enable=False, base_batch_size=16)
