"""Adapting upstream detectors to a dataset."""

import pytest

from swin_dense import InputError, Predictor, evaluate, train
from tests.helpers import read_log, read_state_dict, write_config

TINY_HTC = """
model = dict(
    backbone=dict(_delete_=True, type="SwinBackbone", embed_dims=4, depths=(1, 1, 1, 1),
                  num_heads=(1, 1, 2, 2)),
    neck=dict(in_channels=[4, 8, 16, 32]),
    train_cfg=dict(rpn_proposal=dict(max_per_img=8)),
    test_cfg=dict(rpn=dict(max_per_img=4), rcnn=dict(max_per_img=4)),
)
for head in _base_.model.roi_head.bbox_head:
    head.fc_out_channels = 8
for head in _base_.model.roi_head.mask_head:
    head.num_convs = 1
train_dataloader = val_dataloader = test_dataloader = dict(num_workers=0)
"""


def test_htc_trains_without_semantic_branch_on_instance_data(shapes):
    config = write_config("mmdet::htc/htc_r50_fpn_1x_coco.py", TINY_HTC)
    options = dict(data=shapes, max_iters=1, image_size=(64, 64), seed=0)
    run = train(config, **options)
    assert "no semantic branch" in read_log(run.work_dir)
    assert not any("semantic" in key for key in read_state_dict(run.best))
    assert evaluate(run.best, config, data=shapes) == run.metrics
    assert not Predictor(run.best).model.roi_head.with_semantic
    overrides = {"model.roi_head.semantic_head.num_classes": 5}
    with pytest.raises(InputError, match="semantic_head, which needs semantic label maps"):
        train(config, work_dir="other", cfg_options=overrides, **options)
