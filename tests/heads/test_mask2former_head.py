"""Mask2Former on data in which some objects have no mask."""

import copy

import numpy as np
import pytest
import torch
from mmdet.structures.mask import BitmapMasks
from pycocotools import mask as rle

import swin_dense
from swin_dense.benchmark.workload import Workload
from swin_dense.config.loading import load_config
from swin_dense.datasets.transforms.lazy_masks import LazyMasks
from swin_dense.heads import Mask2FormerHead
from swin_dense.structures.cropped_masks import CroppedMasks, crop_masks
from tests.helpers import edit_json, write_config
from tests.helpers.models import compute_losses
from tests.helpers.panoptic import PANOPTIC_MODEL


def test_object_without_mask_trains_only_the_class():
    config = load_config(str(PANOPTIC_MODEL), {"model.data_preprocessor.batch_augments": None})
    upstream = Workload(config)
    config.model.panoptic_head.type = "swin_dense.heads.Mask2FormerHead"
    workload = Workload(config)
    batch = workload.make_batch((64, 64), 1, objects=2)
    torch.testing.assert_close(compute_losses(workload, batch), compute_losses(upstream, batch))

    del batch["data_samples"][0].gt_sem_seg
    head, results = workload.model.panoptic_head, []
    crops = crop_masks(batch["data_samples"][0].gt_instances.masks)
    for flags in ([False, False], [True, False], [True, True]):
        objects = copy.deepcopy(batch["data_samples"][0].gt_instances)
        flagged = [crop._replace(is_box=flag) for crop, flag in zip(crops, flags, strict=True)]
        objects.masks = CroppedMasks(flagged, 64, 64)
        # Query n predicts object n.
        masks = torch.zeros(1, 10, 64, 64)
        masks[0, :2] = 4 * copy.deepcopy(objects.masks).to_tensor(torch.float32, "cpu")
        masks = (masks - 2).requires_grad_()
        targets = head.preprocess_gt([objects], [None])
        losses = head.loss_by_feat(torch.zeros(1, 1, 10, 134), masks[None], targets, [{}])
        sum(losses.values()).backward()
        assert masks.grad[0].flatten(1).any(1).tolist() == [not f for f in flags] + [False] * 8
        results.append(losses["loss_cls"])
    assert results[0] == results[1] == results[2] > 0


@pytest.mark.parametrize("seed", range(8))
def test_lazy_masks_give_areas_and_boxes_without_decoding(seed):
    random = np.random.default_rng(seed)
    pixels = (random.random((5, 20, 30)) < 0.01).astype(np.uint8)
    encoded = [rle.encode(np.asfortranarray(mask)) for mask in pixels]
    size, box = tuple(random.integers(12, 60, 2).tolist()), np.array([2, 3, 40, 25])
    actual, expected = (
        masks.flip().resize(size).crop(box)
        for masks in (LazyMasks(encoded, np.arange(20), np.arange(30)), BitmapMasks(pixels, 20, 30))
    )
    assert actual.areas.tolist() == expected.areas.tolist()
    assert torch.equal(actual.get_bboxes("hbox").tensor, expected.get_bboxes("hbox").tensor)
    assert "masks" not in vars(actual)


@pytest.mark.slow
def test_training_flags_the_objects_without_a_mask(own_shapes, monkeypatch):
    def remove_disc_masks(content):
        for item in content["annotations"]:
            if item["category_id"] == 1:
                item["segmentation"] = []

    edit_json(own_shapes / "instances_train.json", remove_disc_masks)
    pairs, preprocess = set(), Mask2FormerHead.preprocess_gt

    def record_targets(head, *arguments):
        targets = preprocess(head, *arguments)
        for target in targets if torch.is_grad_enabled() else ():
            pairs.update(zip(target.labels.tolist(), target.is_box.tolist(), strict=True))
        return targets

    monkeypatch.setattr(Mask2FormerHead, "preprocess_gt", record_targets)
    tiny = load_config(str(PANOPTIC_MODEL), {}).model.to_dict()
    head = {key: value for key, value in tiny["panoptic_head"].items() if "cl" not in key}
    model = dict(backbone=tiny["backbone"], panoptic_head=head, test_cfg=dict(max_per_image=9))
    config = write_config(
        PANOPTIC_MODEL.parents[2] / "configs/mask2former_swin_t.py", f"model = {model}"
    )
    options = dict(data=own_shapes, image_size=(64, 64), max_iters=4, val_every=4, seed=0)
    run = swin_dense.train(config, **options)
    assert pairs == {(0, True), (1, False), (2, False)}
    for name in (None, config):
        assert swin_dense.evaluate(run.best, name, data=own_shapes) == run.metrics
