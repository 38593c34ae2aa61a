"""Each fast part against the upstream class that it replaces."""

import pytest
import torch
from mmdet.models import task_modules
from mmengine import Config
from mmengine.structures import InstanceData

from swin_dense.benchmark.memory import measure_peak_bytes
from swin_dense.benchmark.workload import Workload
from swin_dense.datasets.transforms.collation import collate_compactly
from swin_dense.datasets.transforms.lazy_masks import LoadLazyAnnotations
from swin_dense.heads import fixed_shape
from swin_dense.heads.decode_heads import segmentation
from swin_dense.heads.task_modules import sampling, suppression
from swin_dense.ops.cpu import autotune as cpu_autotune
from swin_dense.ops.cpu import convolution
from swin_dense.ops.head_operators import HeadOperators, TritonHeadOperators
from swin_dense.structures.batches import PackedBatch
from swin_dense.structures.masks import PackedMasks
from swin_dense.utils.devices import disable_tf32
from tests.helpers import DETECTOR, ROOT, SEGMENTER, assert_close, get_gradients, mark_slow
from tests.helpers.models import (
    assert_same_training,
    build_workload_pair,
    compute_losses,
    get_tiny_cascade_config,
)

pytestmark = pytest.mark.usefixtures("equal_samples")


class PaddedOperators(HeadOperators):
    """The reference operators, with the padding that the heads keep on a GPU."""

    is_static = True


@pytest.fixture(autouse=True)
def full_precision():
    with disable_tf32():
        yield


@pytest.fixture(
    params=[HeadOperators, TritonHeadOperators if torch.cuda.is_available() else PaddedOperators],
    ids=["compact", "padded"],
)
def operators(request, monkeypatch):
    monkeypatch.setattr(fixed_shape, "select_head_operators", lambda *_: request.param())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model.decode_head.align_corners": True},
        {"model.decode_head.loss_decode.avg_non_ignore": True},
        {"model.decode_head.loss_decode": {"_delete_": True, "type": "DiceLoss"}},
    ],
    ids=str,
)
def test_segmenter_matches_upstream(options, monkeypatch):
    monkeypatch.setattr(segmentation, "_MIN_PIXELS", 0)
    optimized, upstream = build_workload_pair(
        SEGMENTER, options | {"model.decode_head.dropout_ratio": 0}
    )
    batch = optimized.make_batch((70, 93), 3)
    upstream.make_batch((70, 93), 3)
    batch["data_samples"][0].gt_sem_seg.data[:, :20] = 255
    for workload in (optimized, upstream):
        workload.model.auxiliary_head.dropout = None
    assert_same_training(optimized, upstream, batch, 2e-3)

    batch = optimized.make_batch((70, 93), 1)
    batch["data_samples"][0].set_metainfo({"ori_shape": (111, 150)})
    (actual,), (expected,) = optimized.infer(batch), upstream.infer(batch)
    assert actual.seg_logits.data.compute
    assert_close(actual.seg_logits.data, expected.seg_logits.data)
    assert (actual.pred_sem_seg.data != expected.pred_sem_seg.data).sum() <= 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"model.train_cfg.rpn.allowed_border": 0, "model.train_cfg.rpn.pos_weight": 3},
        {
            "model.train_cfg.rpn.assigner.ignore_iof_thr": 0.3,
            "model.train_cfg.rcnn.assigner.ignore_iof_thr": 0.2,
            "model.train_cfg.rcnn.assigner.ignore_wrt_candidates": False,
            "model.train_cfg.rpn.sampler.neg_pos_ub": 2,
        },
        {
            "model.train_cfg.rcnn.pos_weight": 2,
            "model.train_cfg.rcnn.soft_mask_target": True,
            "model.train_cfg.rcnn.sampler.add_gt_as_proposals": False,
            "model.roi_head.bbox_head.loss_cls.class_weight": [1 + n / 9 for n in range(81)],
            "model.roi_head.bbox_head.reg_class_agnostic": True,
            "model.roi_head.mask_head.class_agnostic": True,
            "model.roi_head.bbox_roi_extractor.roi_layer.sampling_ratio": 2,
        },
        {"model.type": "MaskRCNN"},
        {"model.rpn_head.reg_decoded_bbox": True, "model.rpn_head.loss_bbox.type": "GIoULoss"},
        {"model.rpn_head.loss_cls.use_sigmoid": False},
    ],
    ids=str,
)
def test_mask_rcnn_losses_match_upstream_on_mixed_sizes(options, operators):
    optimized, upstream = build_workload_pair(DETECTOR, options)
    batch, other = optimized.make_batch((150, 210), 1, 3), optimized.make_batch((200, 90), 1, 2)
    assert_same_training(
        optimized, upstream, join_batches(batch, other, optimized.make_batch((70, 90), 1, 0)), 1e-4
    )


def join_batches(*batches):
    """One batch of several sizes, in which every image has an ignored region."""
    joined = {key: [x for batch in batches for x in batch[key]] for key in batches[0]}
    for sample in joined["data_samples"]:
        sample.ignored_instances = InstanceData(bboxes=torch.tensor([[9.0, 5, 60, 80]]))
    return joined


@pytest.mark.gpu
@pytest.mark.parametrize("path", [DETECTOR, SEGMENTER], ids=lambda path: path.stem)
def test_packed_batch_gives_the_losses_of_the_data_preprocessor(path, operators):
    workload, _ = build_workload_pair(path)
    model = workload.model
    batch = join_batches(workload.make_batch((70, 93), 1, 300), workload.make_batch((96, 50), 1, 2))
    model.data_preprocessor.size = (96, 96)
    expected = compute_losses(workload, batch)
    torch.manual_seed(1)
    fields = PackedBatch.from_fields(model.collect_fields(batch), workload.device).unpack()
    actual = model.parse_losses(model.compute_losses(model.normalize_images(fields), fields))[1]
    torch.testing.assert_close(actual, expected)


def create_tiny_retinanet():
    tiny = Config.fromfile(DETECTOR).model.backbone
    options = {"model.backbone": {**tiny, "embed_dims": 16}, "model.test_cfg.max_per_img": 10}
    options |= {"model.neck.in_channels": [32, 64, 128], "model.neck.out_channels": 8}
    head = {"in_channels": 8, "feat_channels": 8, "stacked_convs": 1, "num_classes": 3}
    options |= {"model.bbox_head": head, "model.test_cfg.nms_pre": 50}
    return ROOT / "configs/retinanet_swin_t.py", options


def create_tiny_faster_rcnn():
    options = {"model.roi_head.mask_head": None, "model.roi_head.mask_roi_extractor": None}
    return DETECTOR, options | {"model.type": "swin_dense.heads.FasterRCNN"}


def create_sparse_cascade():
    """It has fewer proposals than samples, so its batch norms meet padding."""
    path, options = get_tiny_cascade_config()
    return path, options | {f"model.train_cfg.rcnn.{n}.sampler.num": 40 for n in range(3)}


DETECTORS = {
    "mask": lambda: (DETECTOR,),
    "faster": create_tiny_faster_rcnn,
    "cascade": create_sparse_cascade,
    "retina": create_tiny_retinanet,
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "objects"),
    [("mask", 0), ("mask", 5), ("faster", 200), ("cascade", 3), ("retina", 0), ("retina", 4)],
)
def test_detector_matches_upstream(name, objects, operators):
    optimized, upstream = build_workload_pair(*DETECTORS[name]())
    # Large random deltas make slivers, whose IoU mmcv's float32 class offsets round at random.
    for key, parameter in optimized.model.named_parameters():
        parameter.data *= 0.1 if "_reg." in key else 1
    upstream.model.load_state_dict(optimized.model.state_dict())
    assert_same_training(optimized, upstream, optimized.make_batch((150, 210), 2, objects), 1e-4)
    batch = optimized.make_batch((150, 210), 2)
    for sample in batch["data_samples"]:
        sample.set_metainfo({"ori_shape": (300, 315), "scale_factor": (2 / 3, 0.5)})
    optimized.fill_detections(batch)
    upstream.get_test_cfgs()[0].update(optimized.get_test_cfgs()[0])
    for actual, expected in zip(optimized.infer(batch), upstream.infer(batch), strict=True):
        actual, expected = actual.pred_instances, expected.pred_instances
        assert len(actual) == 10 and torch.equal(actual.labels, expected.labels)
        assert_close(actual.bboxes, expected.bboxes)
        assert_close(actual.scores, expected.scores)
        assert ("masks" in actual) == ("masks" in expected)
        if "masks" in expected:
            assert isinstance(actual.masks, PackedMasks)
            assert (actual.masks != expected.masks).sum() <= 1e-3 * expected.masks.sum() > 0


@pytest.mark.parametrize("overlap", [0.9, 0.001])
def test_select_detections_matches_upstream_with_many_classes(overlap, monkeypatch):
    monkeypatch.setattr(suppression, "MIN_CANDIDATE_COUNT", 1)
    options = {f"model.roi_head.{part}_head.num_classes": 300 for part in ("bbox", "mask")}
    limits = {"score_thr": 0, "nms": {"iou_threshold": overlap}, "max_per_img": 30}
    optimized, upstream = build_workload_pair(DETECTOR, options | {"model.test_cfg.rcnn": limits})
    batch = optimized.make_batch((150, 210), 1)
    actual, expected = (
        workload.infer(batch)[0].pred_instances for workload in (optimized, upstream)
    )
    assert len(actual) == 30 and torch.equal(actual.labels, expected.labels)
    assert (actual.masks != expected.masks).sum() <= 1e-3 * expected.masks.sum() > 0


@pytest.mark.parametrize(
    "name", ["retinanet_r50", mark_slow("mask_rcnn_swin_t"), mark_slow("upernet_swin_t")]
)
def test_full_width_models_match_upstream_with_every_cpu_algorithm(name, monkeypatch):
    monkeypatch.setattr(
        cpu_autotune,
        "_chosen",
        cpu_autotune.CpuAlgorithms(*[True] * len(cpu_autotune.CpuAlgorithms._fields)),
    )
    monkeypatch.setattr(convolution, "_MIN_PIXELS", 256)
    optimized, upstream = build_workload_pair(
        ROOT / f"configs/{name}.py", {"model.backbone.init_cfg": None}
    )
    # Proposals are held fixed, since a rounding could reorder them and so change the sample.
    boxes = (60 * torch.rand(40, 2, 2)).cumsum(1).flatten(1)
    for workload in (optimized, upstream):
        batch = workload.make_batch(*(((128, 192), 4) if "uper" in name else ((192, 256), 2)))
        if "rcnn" in name:
            # The workload would move some of upstream's proposals, and none of ours.
            del workload.model.rpn_head.loss_and_predict
            workload.model.rpn_head.propose_boxes = lambda *_: (
                boxes.repeat(2, 1, 1),
                torch.zeros(2, 40),
            )
            workload.model.rpn_head.predict_by_feat = lambda *_, **__: [
                InstanceData(bboxes=boxes.clone()) for _ in range(2)
            ]
        for module in workload.model.modules():
            if isinstance(module, torch.nn.Dropout2d):
                module.p = 0
    assert_same_training(optimized, upstream, batch, 1e-4)


@pytest.mark.parametrize("path", [DETECTOR, SEGMENTER], ids=lambda path: path.stem)
def test_bfloat16_gradients_are_as_accurate_as_upstream(path):
    optimized, upstream = build_workload_pair(path)
    batch = optimized.make_batch((128, 160), 2)
    upstream.make_batch((128, 160), 2)
    actual, expected = (
        compute_losses(optimized, batch, amp=True),
        compute_losses(upstream, batch, amp=True),
    )
    assert actual["loss"].item() == pytest.approx(expected["loss"].item(), rel=0.05)
    half = get_gradients(optimized.model), get_gradients(upstream.model)
    compute_losses(upstream, batch)
    exact = get_gradients(upstream.model)
    assert half[0].keys() == exact.keys()
    errors = [torch.cat([(g[key] - exact[key]).flatten() for key in exact]).norm() for g in half]
    assert 0 < errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("seed", range(12))
def test_assigner_and_sampler_match_upstream(seed):
    torch.manual_seed(seed)
    # Whole numbers, so that overlaps tie and some boxes are empty.
    priors, boxes, crowds = (
        torch.randint(12, (n, 2, 2)).cumsum(1).flatten(1).float() for n in (300, seed % 6, 1)
    )
    truth = InstanceData(bboxes=boxes, labels=torch.randint(9, (len(boxes),)))
    matching = dict(min_pos_iou=0.3 * (seed % 2), match_low_quality=seed < 9, ignore_iof_thr=0.5)
    results = []
    for source in (sampling, task_modules):
        actual = source.MaxIoUAssigner(0.5, 0.3, **matching).assign(
            InstanceData(priors=priors), truth, InstanceData(bboxes=crowds)
        )
        torch.manual_seed(0)
        sampler = source.RandomSampler(24, 0.25, seed % 4 - 1, add_gt_as_proposals=seed % 3 == 0)
        sampled = sampler.sample(actual, InstanceData(priors=priors), truth)
        results.append([actual.gt_inds, actual.labels, actual.max_overlaps, vars(sampled)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_mask_head_memory_is_independent_of_image_size():
    head = Workload(Config.fromfile(DETECTOR)).model.roi_head
    boxes = torch.tensor([[0.0, 0, 4000, 3000]] + [[100.0, 200, 900, 800]] * 99)
    meta = {"ori_shape": (3000, 4000), "scale_factor": (1.0, 1.0)}
    arguments = torch.randn(100, 1, 28, 28), boxes, torch.zeros(100).long(), meta, head.test_cfg
    results = []

    def predict():
        results.append(head.mask_head._predict_by_feat_single(*arguments, rescale=True))

    assert measure_peak_bytes(predict, torch.device("cpu")) < 20e6
    assert 0 < sum(mask.edges.nbytes for mask in results[0].packed) < 20e6


@pytest.mark.parametrize("path", ["mask_head", "mask_head.conv_logits", "bbox_roi_extractor"])
def test_detector_calls_hooks_of_bypassed_modules(path):
    workload, calls = Workload(Config.fromfile(DETECTOR)), []
    workload.model.roi_head.get_submodule(path).register_forward_hook(lambda *_: calls.append(1))
    workload.train(workload.make_batch((64, 64), 1))
    assert calls == [1]


def test_object_without_mask_trains_only_the_box_branch(operators):
    workload = Workload(Config.fromfile(DETECTOR))
    batch = workload.make_batch((64, 64), 1, 1)
    sample = {
        "ori_shape": (64, 64),
        "instances": [{"mask": [[9, 9, 40, 9, 40, 40]], "ignore_flag": 0}],
    }
    losses = []
    for is_box in (False, True):
        sample["instances"][0]["mask_is_box"] = is_box
        LoadLazyAnnotations()._load_masks(sample)
        batch["data_samples"][0].gt_instances.masks = sample["gt_masks"]
        collate_compactly(list, [{"data_samples": batch["data_samples"][0]}])
        losses.append(workload.train(batch))
    assert losses[0]["loss_mask"] > 0 == losses[1]["loss_mask"] < losses[1]["loss_bbox"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_find_top_k_matches_a_stable_sort(dtype):
    values = torch.tensor([-torch.inf, -110, -0.5, 0, 1e-9, 3], dtype=dtype)[
        torch.randint(6, (2, 99))
    ]
    expected = [x[:, :90] for x in values.sort(descending=True, stable=True)]
    torch.testing.assert_close(suppression.find_top_k(values, 90), expected, rtol=0, atol=0)
