# A feature pyramid over Swin-T or Swin-S. Use it as `model = dict(neck=_base_.neck)`.
# Swin-B needs in_channels=[128, 256, 512, 1024], and Swin-L [192, 384, 768, 1536].
neck = dict(type="FPN", in_channels=[96, 192, 384, 768], out_channels=256, num_outs=5)
