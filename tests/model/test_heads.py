import pytest
import torch

from muap_fast.model.heads import DualEncoderHead, LinearHead


@pytest.mark.parametrize("head_class", [DualEncoderHead, LinearHead])
def test_zero_features_are_data_and_only_presence_indicates_a_missing_modality(head_class):
    generator = torch.Generator().manual_seed(0)
    head = head_class(4 if head_class is DualEncoderHead else 8, 3)
    training_features = {name: torch.randn(20, 4, generator=generator) + 1 for name in ("text", "image")}
    head.fit_standardization(training_features, dict.fromkeys(training_features, torch.ones(20, dtype=torch.bool)))

    features = {"text": torch.zeros(2, 4), "image": torch.ones(2, 4)}
    present = {"text": torch.tensor([True, False]), "image": torch.tensor([True, True])}
    with_zero_text, without_text = head.standardize_features(features, present)
    assert with_zero_text[:4].abs().min() > 0
    assert not without_text[:4].any()
    assert torch.equal(with_zero_text[4:], without_text[4:])
