"""Merging an optimizer's parameter groups."""

import torch

from swin_dense.engine.optim.optimizer import merge_equal_param_groups


def test_merge_equal_param_groups_preserves_updates():
    results = []
    for merged in (False, True):
        torch.manual_seed(0)
        weights = [torch.randn(5, requires_grad=True) for _ in range(6)]
        # A momentum scheduler adds this key, even for Adam.
        groups = [
            {"params": [w], "weight_decay": n % 2, "momentum": 0.9} for n, w in enumerate(weights)
        ]
        optimizer, launched = torch.optim.AdamW(groups, 0.1, fused=True), []
        if merged:
            merge_equal_param_groups(optimizer)
        optimizer.register_step_pre_hook(
            lambda o, *_, seen=launched: seen.append(len(o.param_groups))
        )
        for step in range(2):
            optimizer.param_groups[0]["lr"] = 0.1 + step
            torch.stack(weights).sin().sum().backward()
            optimizer.step()
        assert launched == ([2, 3] if merged else [6, 6])
        results.append([weights, optimizer.state_dict()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
