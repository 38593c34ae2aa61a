"""The heads' kernels against their references: on a GPU if there is one, else interpreted."""

import numpy as np
import pytest
import torch
import torchvision
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData

from swin_dense.backbones.backends import head_check
from swin_dense.heads.task_modules.targets import collect_masks
from swin_dense.ops.head_operators import HeadOperators, TritonHeadOperators
from swin_dense.ops.triton import head_launchers
from swin_dense.structures.batches import PackedBatch
from tests.helpers import assert_all_close, assert_close, mark_slow

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter takes milliseconds for each program.
SCALE = 40 if DEVICE.type == "cuda" else 1
OPERATORS = TritonHeadOperators(), HeadOperators()
SEEDS = pytest.mark.parametrize("seed", [0, 1, 2, *map(mark_slow, range(3, 8))])


def draw_boxes(*shape, extent):
    corners = extent * (1.2 * torch.rand(*shape, 2) - 0.2)
    return torch.cat([corners, corners + extent * torch.rand(*shape, 2) ** 2], -1).to(DEVICE)


@SEEDS
def test_roi_align_kernel_matches_reference(seed):
    torch.manual_seed(seed)
    channels, size, ratio = (5, 20, 130)[seed % 3], (2 + seed, 17 - 5 * (seed % 3)), seed % 3
    maps = [torch.randn(2, channels, 30 >> n, 41 >> n, device=DEVICE) for n in range(3)]
    count = 4 * SCALE
    rois = torch.cat([torch.rand(count, 1).round().to(DEVICE), draw_boxes(count, extent=160)], 1)
    rois[0, 3] = rois[0, 1]
    levels, results = torch.arange(count, device=DEVICE) % 3, []
    slope = torch.randn(count, *size, channels, device=DEVICE)
    for operators in OPERATORS:
        pool = operators.create_pool([x.requires_grad_() for x in maps])
        pooled = pool(rois, levels, [1 / 4, 1 / 8, 1 / 16], size, ratio)
        again = pool(rois[:1], levels[1:2], [1 / 4, 1 / 8], size, ratio)
        results.append([pooled, *torch.autograd.grad([pooled, again], maps, [slope, slope[:1]])])
    assert_all_close(*results)


@SEEDS
def test_cropped_mask_targets_match_roi_align_of_whole_masks(seed):
    torch.manual_seed(seed)
    masks = np.zeros((3, 40, 90), np.uint8)
    masks[0, 9:30, 5:80], masks[1, 25:, 70:] = torch.rand(21, 75) > 0.3, 1
    sample = type("Sample", (), {"gt_instances": InstanceData(masks=BitmapMasks(masks, 40, 90))})
    size = (48, 96) if seed % 2 else None
    fields = PackedBatch.from_fields(collect_masks([sample], size), DEVICE).unpack()
    boxes = draw_boxes(3 * SCALE, extent=90).clamp(min=0).minimum(fields["mask_limits"][0])
    boxes[1] = torch.tensor([60, 20.5, 90, 40])
    owners = torch.arange(len(boxes), device=DEVICE) % 3
    whole = sample.gt_instances.masks.pad(size or (40, 90)).to_tensor(torch.float32, DEVICE)
    rois = torch.cat([owners[:, None], boxes], dim=1)
    expected = torchvision.ops.roi_align(whole[:, None], rois, (5, 28), 1, 0, True)[:, 0]
    for operators in OPERATORS:
        actual = operators.pool_masks(
            fields["pixels"], fields["crops"][0, owners, :5], boxes, (5, 28)
        )
        assert_close(actual, expected)


@SEEDS
def test_nms_kernel_matches_reference(seed):
    torch.manual_seed(seed)
    count = (70 + 9 * seed) * SCALE
    boxes, is_valid = draw_boxes(2, count, extent=30), torch.rand(2, count, device=DEVICE) > 0.1
    labels = torch.randint(3, (2, count), device=DEVICE) if seed % 2 else None
    actual, expected = (x.suppress_boxes(boxes, is_valid, labels, 0.1) for x in OPERATORS)
    assert torch.equal(actual, expected) and 0 < expected.sum() < is_valid.sum()


@SEEDS
def test_assignment_kernel_matches_reference(seed):
    torch.manual_seed(seed)
    # Whole numbers, so that overlaps tie and some boxes are empty.
    boxes = draw_boxes(1 + 2 * (seed % 2), 600 * SCALE, extent=24).round()
    objects = draw_boxes(3, 6 * SCALE, extent=24).round()
    is_valid = torch.rand(3, 600 * SCALE, device=DEVICE) > 0.2
    counts = torch.tensor([6 * SCALE, 0, 2], device=DEVICE)
    arguments = boxes, is_valid, objects, counts, (0.5, 0.3, (None, 0.0, 0.3)[seed % 3])
    assert torch.equal(*(operators.assign_boxes(*arguments) for operators in OPERATORS))


@SEEDS
def test_cross_entropy_kernel_matches_reference(seed):
    torch.manual_seed(seed)
    classes, size = (2, 21, 300)[seed % 3], (1 + 3 * seed, 11 * SCALE)
    logits = 5 * torch.randn(2, 2, 3 * SCALE, classes, device=DEVICE)
    labels = torch.randint(classes + 1, (2, *size), device=DEVICE)
    options = classes, seed % 2 == 1, 0.4
    actual, expected = (x.compute_cross_entropy(logits, labels, *options) for x in OPERATORS)
    assert_all_close(actual, expected)
    labels[0, 0, 0] = classes + 1
    assert OPERATORS[0].compute_cross_entropy(logits, labels, *options)[2].isnan().any()


@pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")
def test_first_use_check_finds_a_wrong_kernel(monkeypatch):
    assert head_check.find_kernel_error(DEVICE, torch.bfloat16) is None
    monkeypatch.setattr(head_launchers, "suppress_boxes", lambda _, is_valid, *rest: is_valid)
    assert "NMS" in head_check.find_kernel_error(DEVICE, torch.bfloat16)
