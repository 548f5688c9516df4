"""The work that the encoder skips, as seen in the operations that it dispatches."""

import pytest
import torch

from muap_fast.engine.encoder_pass import EncoderPass
from muap_kernels.dispatch import hardware
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.primitives.fp8 import QuantizedMatrix
from tests.support.parity import ParityInputs, build_executor, build_model, compute_engine_results

INPUTS = ParityInputs.from_random([3, 20, 7], [0, 1, 2])
TOKEN_COUNT = (3 + 2) + 2 + (7 + 2) + 3 * 10


@pytest.fixture
def calls(monkeypatch):
    recorded_calls, call = [], KernelDispatcher.__call__

    def record_call(self, operation, *arguments):
        recorded_calls.append((operation.name, arguments[0]))
        return call(self, operation, *arguments)

    monkeypatch.setattr(KernelDispatcher, "__call__", record_call)
    return recorded_calls


def get_gemm_token_counts(calls):
    return [operand.shape[0] for name, operand in calls if name in ("linear", "mlp", "mlp backward")]


def test_only_needed_tokens_are_multiplied(tiny_backbone, calls):
    model = build_model(tiny_backbone, first_prompt_layer=1, prompt_layers=2, prompt_length=5)
    executor = build_executor(model)
    batch, parameters = INPUTS.pack_batch(executor), executor.compute_parameters()
    encoder_pass = EncoderPass(model.encoder, executor.dispatcher, batch, parameters, training=True)
    assert get_gemm_token_counts(calls) == [TOKEN_COUNT] * 4 + [TOKEN_COUNT + 15] * 4 + [TOKEN_COUNT + 30] * 4 + [3] * 4
    calls.clear()
    encoder_pass.backward(torch.ones_like(encoder_pass.features.matrix))
    # Nothing below the first prompt, and there only the prompt tokens of the QKV gradient.
    assert get_gemm_token_counts(calls) == [3] * 4 + [TOKEN_COUNT + 30] * 4 + [TOKEN_COUNT + 15] * 3 + [15]


def compute_cosine(first, second):
    return torch.cosine_similarity(first.flatten(), second.flatten(), dim=0)


@pytest.mark.skipif(0 < hardware.get_hardware().capability < 90, reason="FP8 needs Hopper")
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_fp8_changes_only_the_gradients_and_only_slightly(tiny_backbone, device, calls, dropout):
    settings = {"precision": "bf16", "kernels": "auto", "method": "mpvr", "dropout": dropout}
    model = build_model(tiny_backbone, **settings)
    bf16_results = compute_engine_results(model, INPUTS)
    assert not any(isinstance(operand, QuantizedMatrix) for _, operand in calls)
    model.fp8_backward = True
    fp8_results = compute_engine_results(model, INPUTS)
    # Four in each layer below the last, but for the first one's QKV gradient, which has only the prompt tokens.
    assert sum(isinstance(operand, QuantizedMatrix) for _, operand in calls) == 3 * 4 - 1
    assert torch.equal(bf16_results["logits"], fp8_results["logits"])
    assert 0.99 <= compute_cosine(bf16_results["prompts.table"], fp8_results["prompts.table"]) < 0.99999
