_base_ = ["../../configs/erwin_semantickitti.py"]

model = dict(
    backbone=dict(
        widths=(8, 8),
        depths=(2, 2),
        heads=(1, 2),
        ball_sizes=(16, 8),
        strides=(4,),
        decoder_depths=(1,),
        message_rounds=1,
    )
)
train_dataloader = dict(num_workers=0)
