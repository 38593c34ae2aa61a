"""Run-length masks and mask pasting."""

import copy
import pickle

import numpy as np
import pytest
import torch
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask
from mmengine.structures import InstanceData
from pycocotools import mask as coco_mask

from swin_dense.structures import masks
from swin_dense.structures.masks import Mask, PackedMasks, to_masks


@pytest.mark.parametrize("seed", range(20))
def test_mask_round_trips_through_run_lengths(seed):
    random = np.random.default_rng(seed)
    pixels = random.random(random.integers(1, 9, 2)) < (0, 0.2, 0.8, 1)[seed % 4]
    mask = Mask.from_crop(pixels, pixels.shape)
    assert np.array_equal(mask.array(), pixels) and mask.area == pixels.sum()
    assert mask.rle()["counts"].encode() == coco_mask.encode(np.asfortranarray(pixels))["counts"]
    crop, left, top = mask.crop()
    assert np.array_equal(Mask.from_crop(crop, pixels.shape, left, top).edges, mask.edges)


@pytest.mark.parametrize("box", [(3.2, 4.9, 60.1, 30.5), (-9, -9, 99, 99), (10, 10, 10.4, 31)])
@pytest.mark.parametrize("threshold", [0.5, 0.2])
def test_mask_from_probabilities_matches_mmdet(box, threshold):
    probabilities = torch.rand(28, 28)
    patch, region = _do_paste_mask(probabilities[None, None], torch.tensor([box]).float(), 50, 70)
    expected = torch.zeros(50, 70, dtype=torch.bool)
    expected[region] = patch[0] >= threshold
    assert np.array_equal(
        Mask.from_probabilities(probabilities, box, (50, 70), threshold).array(), expected
    )


@pytest.mark.parametrize("seed", range(6))
def test_paste_masks_batched_matches_paste_masks(seed, monkeypatch):
    monkeypatch.setattr(masks, "_GPU_PIXELS_PER_CHUNK", 5000 * seed)
    torch.manual_seed(seed)
    grids, corners = torch.rand(3 * seed, 14, 9), 70 * torch.rand(3 * seed, 2) - 10
    boxes = torch.cat([corners, corners + 60 * torch.rand_like(corners)], dim=1)
    boxes[:1, 2], boxes[1:2, 1] = boxes[:1, 0], torch.nan
    case = grids, boxes, (50, 70), (0.5, 0.2)[seed % 2]
    for actual, expected in zip(
        masks.paste_masks_batched(*case), masks.paste_masks(*case), strict=True
    ):
        assert np.array_equal(actual.edges, expected.edges)


def test_packed_masks_behave_as_a_tensor():
    dense = torch.rand(4, 5, 6) < 0.5

    def pack_masks():
        return PackedMasks(to_masks(dense), (5, 6))

    objects = InstanceData(masks=pack_masks(), scores=torch.arange(4.0))
    selected = objects[objects.scores > 1].cpu().detach().masks
    assert len(selected.packed) == 2 and torch.equal(selected, dense[2:])
    for use in (
        lambda masks: masks.float().sum((1, 2)),
        lambda masks: masks.to("cpu").numpy(),
        lambda masks: torch.cat([masks, masks]),
        lambda masks: torch.stack(list(masks)),
        lambda masks: torch.ones(4, 5, 6)[masks],
        lambda masks: pickle.loads(pickle.dumps(copy.deepcopy(masks))),
        lambda masks: masks[1, 2:].tolist(),
        np.asarray,
    ):
        assert np.array_equal(use(pack_masks()), use(dense))
    edited = pack_masks()
    edited[0][:] = False
    edited[1] = True
    assert [mask.area for mask in to_masks(edited)[:2]] == [0, 30]
