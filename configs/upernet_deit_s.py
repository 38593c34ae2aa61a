_base_ = ["mmseg::vit/vit_deit-s16_mln_upernet_8xb2-160k_ade20k-512x512.py", "_base_/fast.py"]

# The paper's 52M model: the four maps are resized to a pyramid, with no learned neck.
model = dict(
    **_base_.fast_upernet,
    pretrained=None,
    backbone=dict(
        _delete_=True,
        type="PyramidBackbone",
        network="deit_small_patch16_224.fb_in1k",
        img_size=512,
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="timm/deit_small_patch16_224.fb_in1k"),
    ),
    neck=None,
)

# The total batch size that the learning rate and the schedule assume.
auto_scale_lr = dict(enable=False, base_batch_size=16)
