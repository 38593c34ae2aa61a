"""Test-time augmentation for segmenters."""

from typing import Any

from mmseg import models


class SegTTAModel(models.SegTTAModel):
    """mmseg's wrapper, corrected for one-channel heads."""

    def merge_preds(self, data_samples_list: list[list[Any]]) -> list[Any]:
        # Their `seg_logits` are already probabilities, and mmseg 1.2 applies the sigmoid again.
        for samples in data_samples_list if self.module.out_channels == 1 else ():
            for sample in samples:
                sample.seg_logits.data = sample.seg_logits.data.float().logit()
        return super().merge_preds(data_samples_list)
