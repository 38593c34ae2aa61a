"""Small models, and comparisons with their upstream equivalents."""

import contextlib
import copy

import torch
import torch.nn.functional as F
from mmengine import Config
from torch.overrides import TorchFunctionMode

from swin_dense.benchmark.workload import Workload
from swin_dense.config.loading import load_config
from swin_dense.heads import use_upstream_modules
from swin_dense.utils.containers import iter_dicts
from tests.helpers import (
    DETECTOR,
    ROOT,
    assert_close,
    get_gradients,
    randomize_module,
)


def build_workload_pair(path, options=None):
    """Return the config's workload, and one with the same weights in upstream modules."""
    config = Config.fromfile(path)
    config.merge_from_dict(options or {})
    if torch.cuda.is_available() and "Swin" in config.model.backbone.type:
        config.model.backbone.backend = "sdpa"
    upstream = copy.deepcopy(config)
    use_upstream_modules(upstream.model)
    optimized, upstream = Workload(config), Workload(upstream)
    upstream.model.load_state_dict(randomize_module(optimized.model).state_dict())
    return optimized, upstream


def compute_losses(workload, batch, amp=False):
    model = workload.model
    model.train().zero_grad()
    torch.manual_seed(1)
    with torch.autocast(workload.device.type, torch.bfloat16, enabled=amp):
        data = model.data_preprocessor(copy.deepcopy(batch), True)
        total, losses = model.parse_losses(model(**data, mode="loss"))
    total.backward()
    return losses


class SmoothRelu(TorchFunctionMode):
    """ReLU's gradient jumps at zero, so an input within rounding of it moves gradients by 3%."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.relu, torch.Tensor.relu):
            return F.silu(args[0])
        return function(*args, **kwargs or {})


def assert_same_training(optimized, upstream, batch, tolerance):
    for activation in (contextlib.nullcontext(), SmoothRelu()):
        with activation:
            losses = compute_losses(optimized, batch), compute_losses(upstream, batch)
        losses = [{name: value.sum() for name, value in terms.items()} for terms in losses]
        torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-6)
    expected, actual = get_gradients(upstream.model), get_gradients(optimized.model)
    assert expected.keys() == actual.keys()
    max_gradient = max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        # A bias before a batch norm has a gradient of zero, and contains only rounding error.
        if gradient.abs().max() > 1e-6 * max_gradient:
            assert_close(actual[name], gradient, tolerance, name)


def get_tiny_cascade_config():
    tiny = Config.fromfile(DETECTOR).model
    # A norm over 4 channels would amplify rounding to 1e-4 of a gradient.
    tiny.backbone.embed_dims, tiny.neck.in_channels = 16, [16, 32, 64, 128]
    options = {"model.backbone": tiny.backbone, "model.neck": tiny.neck}
    options |= {"model.rpn_head.in_channels": 8, "model.rpn_head.feat_channels": 8}
    for name in ("bbox_roi_extractor", "mask_roi_extractor", "mask_head"):
        options[f"model.roi_head.{name}"] = tiny.roi_head[name]
    for stage in range(3):
        for width in ("in_channels", "conv_out_channels", "fc_out_channels"):
            options[f"model.roi_head.bbox_head.{stage}.{width}"] = 8
        options[f"model.train_cfg.rcnn.{stage}.sampler.num"] = 16
    options |= {"model.test_cfg": tiny.test_cfg, "model.train_cfg.rpn_proposal.max_per_img": 20}
    return ROOT / "configs/cascade_mask_rcnn_swin_t_3x.py", options


MINIMAL_BACKBONE = dict(embed_dims=4, depths=(2, 1, 1, 1), num_heads=(1, 1, 2, 2))


def get_minimal_options(name, **extra_limits):
    """Return cfg-options that shrink a packaged config's model for fast tests."""
    config = load_config(name, {})
    config.model.backbone.update(MINIMAL_BACKBONE, init_cfg=None, drop_path_rate=0)
    for sub_config in iter_dicts(config.model):
        if isinstance(widths := sub_config.get("in_channels"), list) and widths[-1] == 768:
            sub_config["in_channels"] = [4, 8, 16, 32][-len(widths) :]
        limits = {
            "num_layers": 1,
            "num_queries": 20,
            "num_points": 50,
            "max_per_image": 9,
            "max_per_img": 9,
        }
        sub_config.update(
            {
                k: min(v, sub_config[k])
                for k, v in (limits | extra_limits).items()
                if k in sub_config
            }
        )
    return {"model": config.model}
