"""Pins the private torch APIs that the operations call, which any release may change. No GPU is needed for that."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from muap_kernels.backends import torch_private

PRIVATE_NAME_PATTERN = r"torch\.(?:\w+\.)*_[a-zA-Z]\w*(?:\.\w+)*|torch\.ops\.mkldnn\.\w+"
POST_OP = "attr scalars algorithm"
# For each operator: its parameters up to the last one that is passed, and its first results. torch may append optional
# parameters and further results.
SCHEMAS = {
    "aten._flash_attention_forward": (
        "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask",
        "output softmax_logsumexp",
    ),
    "aten._scaled_dot_product_flash_attention_for_cpu": (
        "query key value dropout_p is_causal attn_mask",
        "output logsumexp",
    ),
    "aten._scaled_dot_product_flash_attention_for_cpu_backward": (
        "grad_out query key value out logsumexp dropout_p is_causal attn_mask",
        "grad_query grad_key grad_value",
    ),
    "aten._scaled_mm": ("self mat2 scale_a scale_b bias scale_result out_dtype use_fast_accum", ""),
    "mkldnn._convolution_pointwise": (f"X W B padding stride dilation groups {POST_OP}", "Y"),
    "mkldnn._convolution_transpose_pointwise": (f"X W B padding output_padding stride dilation groups {POST_OP}", "Y"),
    "mkldnn._is_mkldnn_bf16_supported": ("", ""),
    "mkldnn._linear_pointwise": (f"X W B {POST_OP}", "Y"),
    "mkldnn._reorder_linear_weight": ("self batch_size", "Y"),
}
FUNCTIONS = {"torch._C._cuda_getCurrentRawStream", "torch.cuda._sleep"}


def test_private_calls_are_confined_to_one_module_and_pinned():
    module_path = Path(torch_private.__file__)
    source_paths = module_path.parents[1].rglob("*.py")
    names_by_path = {path: set(re.findall(PRIVATE_NAME_PATTERN, path.read_text())) for path in source_paths}
    assert {path for path, names in names_by_path.items() if names} == {module_path}
    called_names = {
        name.replace("torch._scaled_mm", "aten._scaled_mm").removeprefix("torch.ops.")
        for name in names_by_path[module_path]
    }
    assert called_names == {*SCHEMAS, *FUNCTIONS}


@pytest.mark.parametrize("name", SCHEMAS)
def test_operator_schema_is_unchanged(name):
    namespace, operator = name.split(".")
    if namespace == "mkldnn" and not torch_private.HAS_ONEDNN:
        pytest.skip("torch was built without oneDNN")
    schema = getattr(getattr(torch.ops, namespace), operator).default._schema
    parameter_names, result_names = (names.split() for names in SCHEMAS[name])
    assert [argument.name for argument in schema.arguments[: len(parameter_names)]] == parameter_names
    assert all(argument.has_default_value() for argument in schema.arguments[len(parameter_names) :])
    assert [result.name for result in schema.returns[: len(result_names)]] == result_names


def test_function_signatures_are_unchanged():
    assert list(inspect.signature(torch.cuda._sleep).parameters) == ["cycles"]
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert re.search(r"def _cuda_getCurrentRawStream\(device: _int\) -> _int", stubs)


@pytest.mark.gpu
def test_raw_stream_is_current_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert torch_private.get_current_stream(stream.device) == stream.cuda_stream
