"""Checks of CUDA graphs that run on a GPU, and on a stand-in device where there is none."""

import contextlib
import copy
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.nn.utils import parameters_to_vector

import swin_dense
from swin_dense.benchmark.workload import Workload
from swin_dense.config.loading import load_config
from swin_dense.datasets.synthetic import write_shapes_dataset
from swin_dense.heads.task_modules import suppression
from swin_dense.ops import graphs
from swin_dense.ops.graphs import GraphCache
from swin_dense.utils.containers import iter_dicts
from tests.helpers import DETECTOR, SEGMENTER, read_log, read_state_dict, write_config

KERNELS = {"model.backbone.backend": "triton"}


def create_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LeakyReLU(0.5)).cuda()


def run_calls(cache, function, root, count=5, expected=None, rows=3):
    """Call `function` through `cache` on new inputs, and compare each result with a plain call."""
    for _ in range(count):
        x = torch.randn(rows, 4).cuda()
        with torch.no_grad():
            (actual,) = cache.run(lambda x: [function(x)], [x], root)
            torch.testing.assert_close(actual.cpu(), (expected or function)(x).cpu())


def check_replay_follows_changed_settings():
    model, cache = create_model(), GraphCache("test")
    run_calls(cache, model, model)
    assert cache.replay_count == 3
    for change in (
        lambda: setattr(model[1], "negative_slope", 3.0),
        lambda: setattr(model[0].weight, "data", 2 * model[0].weight.data),
        lambda: model.append(torch.nn.Tanh()),
    ):
        before = cache.replay_count
        change()
        run_calls(cache, model, model)
        assert cache.replay_count == before + 3
    calls = []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    run_calls(cache, model, model)
    assert len(calls) == 10 and len(copy.deepcopy(cache)) == 0


def check_stale_graph_is_rejected():
    model, cache, frozen = create_model(), GraphCache("test"), [1.0]
    for factor in range(2, 8):
        frozen[0] = float(factor)
        run_calls(cache, lambda x: model(x) * frozen[0], model, count=1)
    assert cache.replay_count == 1 and cache.max_count == 0


def check_failed_capture_falls_back():
    model, cache = create_model(), GraphCache("test")
    run_calls(cache, lambda x: model(x) * float(x.sum()), model)
    assert cache.replay_count == cache.max_count == 0
    assert torch.rand(3, device="cuda").isfinite().all()
    run_calls(cache := GraphCache("test"), model, model)
    assert cache.replay_count == 3


def check_second_thread_disables_graphs():
    model, cache = create_model(), GraphCache("test")
    run_calls(cache, model, model)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(cache.run, lambda: ["eager"], [], model).result() == ["eager"]
    run_calls(cache, model, model)
    assert cache.replay_count == 3


def check_cache_is_bounded():
    model, cache = create_model(), GraphCache("test")
    cache.max_count = 2
    for rows in (5, 4, 3, 2):
        run_calls(cache, model, model, rows=rows)
    assert len(cache) == 2


def check_out_of_memory_releases_graphs_and_retries():
    model, cache, total = create_model(), GraphCache("test"), torch.zeros(1).cuda()
    run_calls(cache, model, model)

    def add_once(x):
        total.add_(1)
        if graphs.has_graphs():
            raise torch.OutOfMemoryError
        return [x]

    cache.run(add_once, [torch.zeros(9).cuda()], model, get_state=lambda: [total])
    assert total.item() == 1 and len(cache) == 0


def check_backbone_in_user_graph():
    options = {"embed_dims": 16, "depths": (2,), "num_heads": (2,), "drop_path_rate": 0}
    backend = KERNELS.get("model.backbone.backend", "sdpa")
    backbone = swin_dense.SwinV2Backbone(**options, backend=backend).cuda()
    images = torch.randn(2, 3, 40, 52).cuda()

    def run_step():
        (output,) = backbone(images)
        return output.detach(), *torch.autograd.grad(output.sin().sum(), [*backbone.parameters()])

    run_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = run_step()
    images.copy_(torch.randn(images.shape))
    graph.replay()
    torch.testing.assert_close(*([x.cpu() for x in results] for results in (actual, run_step())))


def train_model(config, name, *lines, **flags):
    if not Path("data").exists():
        write_shapes_dataset(Path("data"), train=6, val=3, size=64)
    options = KERNELS | flags.pop("cfg_options", {})
    flags = {"max_iters": 8, "image_size": (64, 64), "seed": 0, "val_every": 8} | flags
    return swin_dense.train(
        write_config(config, *lines), data="data", work_dir=name, cfg_options=options, **flags
    )


def read_losses(run):
    rows = map(json.loads, (run.work_dir / "history.jsonl").read_text().splitlines())
    return torch.tensor([row["train"]["loss"] for row in rows if row.get("train")])


def assert_same_run(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(read_losses(actual), read_losses(expected), rtol=tolerance, atol=0)
    for name, weight in read_state_dict(expected.last).items():
        other = (
            read_state_dict(actual.last)[name]
            if name.endswith(("tracked", "running_var"))
            else weight
        )
        torch.testing.assert_close(other, weight, rtol=10 * tolerance, atol=0)


SGD = "optim_wrapper = dict(_delete_=True, optimizer=dict(type='SGD', lr=0.02, momentum=0.9))"
FEATURES = (
    "optim_wrapper = dict(accumulative_counts=2, clip_grad=dict(max_norm=0.5), "
    "optimizer=dict(lr=1e-3))",
    "param_scheduler = [dict(type='CosineAnnealingLR', by_epoch=False, T_max=8)]",
    "custom_hooks = [dict(type='EMAHook', momentum=0.5)]",
)


def check_training_matches_eager(config, *lines):
    flags = {"amp": False, "batch_size": 2}
    replayed = train_model(config, "replayed", *lines, **flags)
    for name in ("training", "optimizer"):
        assert f"The {name} step runs as a CUDA graph" in read_log("replayed")
    eager = train_model(config, "eager", *lines, no_cuda_graphs=True, **flags)
    assert "as a CUDA graph" not in read_log("eager")
    assert_same_run(replayed, eager)
    assert read_losses(eager).std() > 0


def check_detector_training():
    check_training_matches_eager(DETECTOR, SGD)


def check_segmenter_training():
    check_training_matches_eager(SEGMENTER, *FEATURES)


def check_scheduled_momentum_matches():
    line = "param_scheduler = [dict(type='LinearMomentum', start_factor=0.1, by_epoch=False)]"
    flags = {"amp": False, "batch_size": 2}
    replayed = train_model(SEGMENTER, "replayed", line, **flags)
    assert "The optimizer step runs as" not in read_log("replayed")
    assert_same_run(replayed, train_model(SEGMENTER, "eager", line, no_cuda_graphs=True, **flags))


def check_step_matches_mmengine():
    """Without random layers, mmengine's own step must give the same losses."""
    options = {f"model.{head}_head.dropout_ratio": 0 for head in ("decode", "auxiliary")}
    options |= {"model.backbone.drop_path_rate": 0}
    upstream = options | {"model.type": "EncoderDecoder"}
    runs = [
        train_model(SEGMENTER, name, *FEATURES, amp=False, cfg_options=own)
        for name, own in (("replayed", options), ("upstream", upstream))
    ]
    assert "Training runs without CUDA graphs" in read_log("upstream")
    assert_same_run(*runs)


def check_resumed_run_matches():
    flags = {"amp": False, "checkpoint_every": 4}
    whole = train_model(SEGMENTER, "whole", **flags)
    resumed = train_model(SEGMENTER, "resumed", resume="whole/iter_4.pth", **flags)
    torch.testing.assert_close(read_losses(resumed)[-4:], read_losses(whole)[4:], rtol=1e-3, atol=0)


def check_non_finite_step_is_skipped():
    workload = Workload(load_config(str(SEGMENTER), KERNELS))
    batch = workload.make_batch((32, 32), 2)
    batch["inputs"] = [image.float() for image in batch["inputs"]]
    for group in workload.optimizer.optimizer.param_groups:
        group["lr"] = 0.01
    for is_finite in (True, True, True, True, False, True):
        before = parameters_to_vector(workload.model.parameters()).detach().cpu()
        factor = 1 if is_finite else torch.nan
        workload.train(batch | {"inputs": [image * factor for image in batch["inputs"]]})
        after = parameters_to_vector(workload.model.parameters()).detach().cpu()
        assert torch.equal(before, after) != is_finite
        assert workload.graph_step.guard.found_inf != is_finite
    assert workload.graph_step.update_graphs.replay_count >= 3


def check_prediction_is_exact():
    """Too few candidates for NMS make a replay give way to a complete eager pass."""
    config = load_config(str(DETECTOR), KERNELS | {"model.test_cfg.rcnn.score_thr": 0.0})
    config.model.test_cfg.rcnn.nms.iou_threshold = 0.001
    replayed, eager = (Workload(config, cuda_graphs=on) for on in (True, False))
    with contextlib.ExitStack() as stack:
        default = suppression.MIN_CANDIDATE_COUNT
        stack.callback(setattr, suppression, "MIN_CANDIDATE_COUNT", default)
        for size, count in (((64, 96), default), ((96, 64), 1)):
            batch = eager.make_batch(size, 2)
            for _ in range(4):
                batch["inputs"] = [image.roll(5, 1) for image in batch["inputs"]]
                suppression.MIN_CANDIDATE_COUNT = count
                actual = replayed.infer(batch)
                suppression.MIN_CANDIDATE_COUNT = default
                for a, b in zip(actual, eager.infer(batch), strict=True):
                    assert len(b.pred_instances) == 10
                    torch.testing.assert_close(
                        *(dict(x.pred_instances.cpu().numpy().items()) for x in (a, b))
                    )
    assert replayed.model.graphs.replay_count == 4


def check_every_family_is_captured():
    for name in (
        *("retinanet_swin_t", "retinanet_r50", "retinanet_pvt_s", "retinanet_pvtv2_b2"),
        *("retinanet_pit_s", "retinanet_bit_r50", "cascade_mask_rcnn_swinv2_t_3x"),
        *("upernet_deit_s", "upernet_r50", "semantic_fpn_swin_t"),
    ):
        config = load_config(name, KERNELS if "swin" in name else {})
        for part in iter_dicts(config.model):
            part.update({key: 8 for key in ("num", "max_per_img", "nms_pre") if key in part})
        workload = Workload(config)
        batch = workload.make_batch((64, 64), 2, 2)
        for step in (workload.train, workload.infer):
            for _ in range(3):
                step(batch)
        step = workload.graph_step
        for cache in (step.backward_graphs, step.update_graphs, workload.model.graphs):
            assert cache.replay_count and cache.max_count, (name, cache.name)


def compare_processes_with_accumulation():
    """In each of two processes: averaging over them equals accumulating both batches in one."""
    options = KERNELS | {"model.backbone.drop_path_rate": 0, "optim_wrapper.clip_grad.max_norm": 1}
    options |= {f"model.{head}_head.dropout_ratio": 0 for head in ("decode", "auxiliary")}
    # Both processes share the first device.
    os.environ["LOCAL_RANK"], weights = "0", []
    for is_distributed in (False, True):
        workload = Workload(load_config(str(SEGMENTER), options))
        batches = [workload.make_batch(size, 2) for size in ((32, 32), (32, 64))]
        if is_distributed:
            torch.distributed.init_process_group("gloo")
            batches = [batches[torch.distributed.get_rank()]]
        for group in workload.optimizer.optimizer.param_groups:
            group.update(lr=0.1, eps=1.0)
        step, start = workload.graph_step, parameters_to_vector(workload.model.parameters())
        for _ in range(5):
            step.launch_step(list(map(step.upload_batch, batches)), lambda _: None)()
        assert step.backward_graphs.replay_count >= 3
        weights.append((parameters_to_vector(workload.model.parameters()) - start).detach().cpu())
    assert (weights[0] - weights[1]).norm() < 1e-2 * weights[0].norm()
    torch.distributed.destroy_process_group()


CHECKS = {name[6:]: check for name, check in globals().copy().items() if name.startswith("check_")}
del CHECKS["training_matches_eager"]
