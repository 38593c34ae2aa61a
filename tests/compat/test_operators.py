"""mmcv's operators through the replacement `_ext`, against definitions written as loops."""

import itertools
import math

import pytest
import torch
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

import swin_dense  # noqa: F401


def sample_bilinear(image, y, x):
    """Bilinear value of a (C, H, W) image, which is zero outside."""
    top, left, total = (
        math.floor(torch.as_tensor(y).item()),
        math.floor(torch.as_tensor(x).item()),
        0 * image[:, 0, 0],
    )
    for row, column in itertools.product((top, top + 1), (left, left + 1)):
        if 0 <= row < image.shape[1] and 0 <= column < image.shape[2]:
            total = total + image[:, row, column] * (1 - abs(y - row)) * (1 - abs(x - column))
    return total


def create_leaves(*shapes):
    return [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, inputs, weights) for out in (actual, expected))
    )


def compute_iou(a, b, offset):
    def compute_area(box):
        return max(box[2] - box[0] + offset, 0) * max(box[3] - box[1] + offset, 0)

    intersection = compute_area([*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])])
    return intersection / (compute_area(a) + compute_area(b) - intersection)


def run_reference_nms(boxes, scores, offset, decay, min_score):
    remaining, kept = dict(enumerate(scores.tolist())), {}
    while remaining:
        best = max(remaining, key=remaining.get)
        kept[best] = remaining.pop(best)
        remaining = {
            i: s * decay(compute_iou(boxes[best].tolist(), boxes[i].tolist(), offset))
            for i, s in remaining.items()
        }
        remaining = {i: s for i, s in remaining.items() if s >= min_score}
    return kept


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("count", [0, 1, 60])
def test_nms_and_soft_nms(offset, count):
    corners = 20 * torch.rand(count, 2)
    boxes = torch.cat([corners, corners + 2 + 10 * torch.rand(count, 2)], dim=1)
    scores = 0.1 + 0.9 * torch.rand(count)
    decays = {
        "naive": lambda iou: float(iou < 0.3),
        "linear": lambda iou: 1 - iou if iou >= 0.3 else 1,
        "gaussian": lambda iou: math.exp(-(iou**2) / 0.5),
    }
    hard = run_reference_nms(boxes, scores, offset, decays["naive"], 0.05)
    assert ops.nms(boxes, scores, 0.3, offset)[1].tolist() == list(hard)
    for method, decay in decays.items():
        expected = run_reference_nms(boxes, scores, offset, decay, 0.05)
        detections, kept = ops.soft_nms(boxes, scores, 0.3, 0.5, 0.05, method, offset)
        assert kept.tolist() == list(expected)
        assert detections[:, 4].tolist() == pytest.approx(list(expected.values()), abs=1e-5)
        assert torch.equal(detections[:, :4], boxes[kept])


@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (2, False)])
def test_roi_align(ratio, aligned):
    (features,) = create_leaves((2, 3, 12, 14))
    rois = torch.tensor([[0, 2.3, 3.1, 19.7, 15.2], [1, 5.5, 1.5, 9.1, 20.0]], dtype=torch.double)
    expected = []
    for image, *box in rois.tolist():
        left, top, right, bottom = (0.5 * value - 0.5 * aligned for value in box)
        height, width = (bottom - top) / 2, (right - left) / 3
        rows, columns = ratio or math.ceil(height), ratio or math.ceil(width)
        for i, j in itertools.product(range(2), range(3)):
            points = [
                sample_bilinear(
                    features[int(image)],
                    top + (i + (a + 0.5) / rows) * height,
                    left + (j + (b + 0.5) / columns) * width,
                )
                for a, b in itertools.product(range(rows), range(columns))
            ]
            expected.append(torch.stack(points).mean(dim=0))
    expected = torch.stack(expected).view(2, 2, 3, 3).permute(0, 3, 1, 2)
    actual = ops.roi_align(features, rois, (2, 3), 0.5, ratio, "avg", aligned)
    assert_same_with_gradients(actual, expected, [features])


@pytest.mark.parametrize("weighted", [False, True])
def test_sigmoid_focal_loss(weighted):
    (logits,) = create_leaves((9, 4))
    labels = torch.randint(4 if weighted else 5, (9,))
    weight = torch.rand(4, dtype=torch.double) if weighted else None
    p, is_target = logits.sigmoid(), labels[:, None] == torch.arange(4)
    expected = torch.where(
        is_target, -0.3 * (1 - p) ** 1.5 * p.log(), -0.7 * p**1.5 * (1 - p).log()
    )
    expected = expected * weight[labels, None] if weighted else expected
    actual = ops.sigmoid_focal_loss(logits, labels, 1.5, 0.3, weight, "none")
    assert_same_with_gradients(actual, expected, [logits])


@pytest.mark.parametrize("variant", ["plain", "modulated", "modulated with bias"])
def test_deformable_convolution(variant):
    """Two weight and offset groups, with a stride, padding and dilation that differ by axis."""
    x, weight, offset, mask, bias = create_leaves(
        (1, 4, 5, 5), (2, 2, 2, 3), (1, 24, 3, 1), (1, 12, 3, 1), (2,)
    )
    geometry = ((2, 1), (1, 0), (1, 2), 2, 2)
    expected = torch.zeros(1, 2, 3, 1, dtype=torch.double)
    for group, row, (tap, (i, j)) in itertools.product(
        range(2), range(3), enumerate(itertools.product(range(2), range(3)))
    ):
        dy, dx = offset[0].view(2, 6, 2, 3)[group, tap, :, row]
        value = sample_bilinear(x[0, 2 * group : 2 * group + 2], 2 * row - 1 + i + dy, 2 * j + dx)
        gate = 1 if variant == "plain" else mask[0, 6 * group + tap, row, 0]
        expected[0, group, row, 0] += gate * value @ weight[group, :, i, j]
    inputs = [x, weight, offset]
    if variant == "plain":
        actual = ops.deform_conv2d(x, offset, weight, *geometry)
    elif variant == "modulated":
        actual, inputs = (
            ops.modulated_deform_conv2d(x, offset, mask, weight, None, *geometry),
            [*inputs, mask],
        )
    else:
        actual = ops.modulated_deform_conv2d(x, offset, mask, weight, bias, *geometry)
        expected, inputs = expected + bias[:, None, None], [*inputs, mask, bias]
    assert_same_with_gradients(actual, expected, inputs)


def test_multi_scale_deformable_attention(monkeypatch):
    monkeypatch.setattr("swin_dense.ops.deformable_attention._CPU_POINTS", 1)
    shapes, starts = torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12])
    value, weights = create_leaves((2, 16, 2, 3), (2, 2, 2, 2, 2))
    locations = (1.2 * torch.rand(2, 2, 2, 2, 2, 2, dtype=torch.double) - 0.1).requires_grad_()
    expected = torch.zeros(2, 2, 2, 3, dtype=torch.double)
    for index in itertools.product(range(2), repeat=5):
        batch, query, head, level, _ = index
        (height, width), start = shapes[level].tolist(), starts[level]
        image = value[batch, start : start + height * width, head].t().view(3, height, width)
        x, y = locations[index]
        expected[batch, query, head] += weights[index] * sample_bilinear(
            image, y * height - 0.5, x * width - 0.5
        )
    actual = MultiScaleDeformableAttnFunction.apply(value, shapes, starts, locations, weights, 2)
    assert_same_with_gradients(actual, expected.flatten(2), [value, locations, weights])


def test_unsupported_operator_raises_with_its_name():
    with pytest.raises(NotImplementedError, match="box_iou_rotated needs compiled mmcv"):
        ops.box_iou_rotated(torch.rand(1, 5), torch.rand(1, 5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_batched_nms_suppresses_half_precision_boxes_of_high_class_index(dtype):
    boxes = torch.tensor([[1000, 1000, 1080, 1080], [1000, 1000, 1080, 1072]], dtype=dtype)
    scores = torch.tensor([0.9, 0.8], dtype=dtype)
    _, kept = ops.batched_nms(boxes, scores, torch.tensor([79, 79]), dict(iou_threshold=0.5))
    assert kept.tolist() == [0]
