import copy
import functools
import pickle
from types import SimpleNamespace

import mmcv
import numpy as np
import pytest
import torch
from mmcv.transforms import RandomChoice, RandomResize
from mmdet.datasets import transforms as detection
from mmengine.dataset import Compose
from mmengine.structures import PixelData
from mmseg.datasets import transforms as segmentation
from mmseg.structures import SegDataSample
from PIL import Image
from torch.utils.data import DataLoader

from swin_dense.datasets.transforms import transfer
from swin_dense.datasets.transforms.acceleration import accelerate_pipeline
from swin_dense.datasets.transforms.collation import collate_compactly
from swin_dense.datasets.transforms.lazy_masks import LoadLazyAnnotations


def run_both_pipelines(transforms, sample, seed):
    """Return the results of the accelerated pipeline and of the upstream one."""
    upstream = SimpleNamespace(pipeline=Compose(transforms))
    optimized, results = copy.deepcopy(upstream), []
    accelerate_pipeline(SimpleNamespace(dataset=optimized))
    assert type(optimized.pipeline.transforms[-1]) is not type(transforms[-1])
    for dataset in (optimized, upstream):
        np.random.seed(seed)
        results.append(dataset.pipeline(copy.deepcopy(sample)))
    return results


@pytest.mark.parametrize("seed", range(24))
def test_segmentation_pipeline_gives_upstream_pixels(seed):
    random = np.random.default_rng(seed)
    height, width = random.integers(20, 70, 2)
    labels = np.zeros((height, width), np.uint8)
    labels[: seed % 9], labels[:, -seed:] = 3, 255 * (seed % 2)
    image = random.integers(256, size=(height, width, 3)).astype(np.uint8 if seed % 8 else "f4")
    transforms = [
        segmentation.RandomCrop((30, 26), cat_max_ratio=0.75),
        segmentation.RandomFlip(0.5),
        segmentation.PhotoMetricDistortion(),
    ]
    sample = {"img": image, "gt_seg_map": labels, "seg_fields": ["gt_seg_map"]}
    np.testing.assert_equal(*run_both_pipelines(transforms, sample, seed))


def test_resize_before_crop_gives_upstream_pixels():
    random = np.random.default_rng(0)
    for seed in range(300):
        size = random.integers(8, 90, 2).tolist()
        # Ratios of 1/2, 1 and nearly 1 have their own branches in OpenCV.
        ratios = [(0.3, 3.0), (0.5, 0.5), (0.97, 1.03)][seed % 3]
        options = {"resize_type": segmentation.Resize, "keep_ratio": True}
        resize = RandomResize(tuple(size), ratios, **options)
        transforms = [resize, segmentation.RandomCrop(tuple(random.integers(1, 60, 2).tolist()))]
        sample = {"img": random.integers(256, size=(*size, 3), dtype=np.uint8)}
        np.testing.assert_equal(*run_both_pipelines(transforms, sample, seed))
    accelerate_pipeline(SimpleNamespace(pipeline=Compose(transforms)))
    assert type(resize.resize) is not segmentation.Resize


@pytest.mark.parametrize("size", [(1, 1), (1, 4), (4, 1), (3, 3), (37, 70)])
@pytest.mark.parametrize("direction", ["horizontal", "vertical", "diagonal"])
@pytest.mark.parametrize("pack", [detection.PackDetInputs, segmentation.PackSegInputs])
def test_packing_gives_the_upstream_tensor_of_a_flipped_image(pack, direction, size):
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    actual, expected = run_both_pipelines([pack()], {"img": mmcv.imflip(image, direction)}, 0)
    assert torch.equal(actual["inputs"], expected["inputs"]) and actual["inputs"].is_contiguous()


@pytest.mark.filterwarnings("ignore:`reduce_zero_label`")
@pytest.mark.parametrize("label_map", [None, {0: 5, 5: 0, 255: 1}])
@pytest.mark.parametrize("reduces_zero", [False, True])
@pytest.mark.parametrize("mode", ["L", "L with transparency", "P", "I;16", "1"])
def test_label_loading_gives_upstream_labels(mode, reduces_zero, label_map):
    image = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(8, 32)).convert(mode.split()[0])
    image.save("labels.png", **({"transparency": 7} if "transparency" in mode else {}))
    sample = {"seg_map_path": "labels.png", "reduce_zero_label": reduces_zero, "seg_fields": []}
    transforms = [segmentation.LoadAnnotations()]
    np.testing.assert_equal(*run_both_pipelines(transforms, sample | {"label_map": label_map}, 0))


def test_accelerate_pipeline_replaces_transforms_inside_wrappers():
    load = detection.LoadAnnotations(with_mask=True)
    accelerate_pipeline(SimpleNamespace(pipeline=Compose([RandomChoice([[load]])])))
    assert type(load) is LoadLazyAnnotations


@pytest.mark.parametrize("seed", range(12))
def test_cropped_masks_equal_upstream_masks(seed):
    random = np.random.default_rng(seed)
    instances = [
        {"bbox": [0, 0, 60, 40], "bbox_label": 0, "ignore_flag": int(n == 3), "mask": [outline]}
        for n, outline in enumerate(random.uniform(-5, 60, (4, 8)).tolist())
    ]
    transforms = [
        detection.LoadAnnotations(with_mask=True),
        detection.Resize(scale=tuple(random.integers(20, 200, 2).tolist()), keep_ratio=seed < 6),
        detection.RandomFlip(0.9, ["horizontal", "vertical"]),
        detection.RandomCrop((40, 50), allow_negative_crop=True),
        detection.PackDetInputs(),
    ]
    sample = {"img": np.zeros((40, 60, 3), np.uint8), "ori_shape": (40, 60), "instances": instances}
    actual, expected = run_both_pipelines(transforms, sample, seed)
    (actual,) = pickle.loads(pickle.dumps(collate_compactly(list, [actual])))
    masks = [item["data_samples"].gt_instances.masks for item in (actual, expected)]
    assert "masks" not in vars(masks[0])
    np.testing.assert_equal(*(x.pad((64, 64)).masks for x in masks))


@pytest.mark.parametrize("largest", [255, 256, -1])
def test_collate_compactly_delivers_the_same_labels(largest):
    labels = torch.tensor([[[0, 7], [largest, 3]]])
    item = {"data_samples": SegDataSample(gt_sem_seg=PixelData(data=labels))}
    collate = functools.partial(collate_compactly, list)
    loader = DataLoader([item], collate_fn=collate, num_workers=1, multiprocessing_context="fork")
    ((received,),) = loader
    torch.testing.assert_close(received["data_samples"].gt_sem_seg.data, labels)


def collate_with_buffer_count(items):
    return collate_compactly(list, items), len(transfer._shared_buffers)


def test_collate_compactly_reuses_buffers_without_changing_earlier_batches():
    items = [
        {
            "inputs": torch.randint(256, (3, size, 5), dtype=torch.uint8),
            "others": [torch.rand(size, 4).T, torch.rand(0, 4), torch.tensor(size)],
            "half": torch.rand(2).bfloat16(),
        }
        for size in np.random.default_rng(0).integers(1, 500, 20).tolist()
    ]
    options = {"num_workers": 1, "prefetch_factor": 2, "multiprocessing_context": "fork"}
    loader = DataLoader(items, collate_fn=collate_with_buffer_count, **options)
    batches, buffer_counts = zip(*loader, strict=True)
    torch.testing.assert_close([item for (item,) in batches], items, rtol=0, atol=0)
    assert max(buffer_counts) <= 2
