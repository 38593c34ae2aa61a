"""Layer-wise learning-rate decay."""

import pytest
from mmengine import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, init_default_scope

from swin_dense import InputError
from tests.helpers import DETECTOR, SEGMENTER


@pytest.mark.parametrize("config", [DETECTOR, SEGMENTER], ids=lambda path: path.stem)
@pytest.mark.parametrize(
    "constructor", ["SwinLayerDecayConstructor", "LearningRateDecayOptimizerConstructor"]
)
def test_layer_decay_scales_learning_rates_and_checks_arguments(config, constructor):
    config = Config.fromfile(config)
    init_default_scope(config.default_scope)
    model, wrapper = MODELS.build(config.model), config.optim_wrapper
    wrapper.update(constructor=constructor, optimizer=dict(type="AdamW", lr=64.0, weight_decay=0.1))
    wrapper.paramwise_cfg.update(decay_rate=0.5, decay_type="layer_wise", num_layers=5)
    groups = {g["params"][0]: g for g in build_optim_wrapper(model, wrapper).optimizer.param_groups}
    assert groups.keys() == set(model.parameters())
    layers = ["patch_embed", "stages.0.blocks.1", "stages.0.downsample", "stages.3", "norm3"]
    compute_learning_rates = [
        {groups[p]["lr"] for p in model.backbone.get_submodule(n).parameters()} for n in layers
    ]
    assert (
        compute_learning_rates == [{1}, {4}, {4}, {32}, {64}]
        and groups[model.backbone.norm3.bias]["weight_decay"] == 0
    )
    for rate in (9, -0.5, 0, "0.9", float("nan")):
        wrapper.paramwise_cfg.decay_rate = rate
        with pytest.raises(InputError, match=r"decay_rate is .*, expected a number in \(0, 1\]"):
            build_optim_wrapper(model, wrapper)
    wrapper.paramwise_cfg.update(decay_rate=1, num_layers=12)
    with pytest.raises(InputError, match="has 5 blocks"):
        build_optim_wrapper(model, wrapper)
