_base_ = ["mmseg::vit/vit_vit-b16_mln_upernet_8xb2-160k_ade20k-512x512.py", "_base_/fast.py"]

# The neck makes the pyramid, so the four maps stay at ViT's stride.
model = dict(
    **_base_.fast_upernet,
    pretrained=None,
    backbone=dict(
        _delete_=True,
        type="PyramidBackbone",
        network="vit_base_patch16_224.augreg_in21k_ft_in1k",
        strides=(16, 16, 16, 16),
        img_size=512,
        init_cfg=dict(
            type="Pretrained", checkpoint="timm/vit_base_patch16_224.augreg_in21k_ft_in1k"
        ),
    ),
    data_preprocessor=dict(mean=[127.5] * 3, std=[127.5] * 3),
)

# The total batch size that the learning rate and the schedule assume.
auto_scale_lr = dict(enable=False, base_batch_size=16)
