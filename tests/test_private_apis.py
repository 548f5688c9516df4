"""Pins the private APIs of torch and DeepSpeed that `muap_fast` uses, so that a failure identifies what changed."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import muap_fast
from muap_fast.runtime.distributed import open_process_group
from muap_fast.runtime.isolation import PRECISION_TARGETS
from muap_fast.training.step import optimizer as optimizer_module
from muap_fast.training.step.deepspeed_engine import start_deepspeed_engine
from tests.support.parity import build_model

TESTED_NAMES = {
    "torch._C._get_fp32_precision_getter",
    "torch._C._set_fp32_precision_setter",
    "torch._C._len_torch_function_stack",
    "torch.autograd._profiler_enabled",
    "torch._amp_update_scale_",
    "torch._foreach",
    # The following are undocumented attributes of torch's optimizers and of DeepSpeed.
    "found_inf",
    "__compatible_ops__",
    "cdb",
    "_WORLD_GROUP",
}


def iter_private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            dotted_name = ast.unparse(node)
            if re.fullmatch(r"(torch|dist|nn|deepspeed)(\.\w+)*\._(?!_|C$)\w+", dotted_name):
                yield re.sub(r"(?<=_foreach)_\w+", "", dotted_name)
            if node.attr in TESTED_NAMES:
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in TESTED_NAMES:
            yield node.value


def test_every_private_name_is_tested_and_confined_to_one_module():
    paths_by_name = defaultdict(set)
    for path in Path(muap_fast.__file__).parent.rglob("*.py"):
        for name in iter_private_names(path.read_text()):
            paths_by_name[name].add(path)
    assert paths_by_name.keys() == TESTED_NAMES
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}


@pytest.mark.parametrize(("backend", "operation"), PRECISION_TARGETS)
def test_precision_accessors_match_torch_backends(backend, operation):
    public_settings = getattr(getattr(torch.backends, backend), operation)
    original_precision = public_settings.fp32_precision
    try:
        torch._C._set_fp32_precision_setter(backend, operation, "tf32")
        assert public_settings.fp32_precision == torch._C._get_fp32_precision_getter(backend, operation) == "tf32"
    finally:
        public_settings.fp32_precision = original_precision


def test_default_device_is_on_function_mode_stack():
    original_length = torch._C._len_torch_function_stack()
    with torch.device("meta"):
        assert torch._C._len_torch_function_stack() == original_length + 1


def test_profiler_enabled_tracks_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True):
        assert torch.autograd._profiler_enabled()
    assert not torch.autograd._profiler_enabled()


def test_foreach_operations_accept_lists_and_scalar_tensor():
    tensors = [torch.tensor(1.0), torch.tensor([2.0, 3.0])]
    factor = torch.tensor(2.0)
    doubled = [2 * tensor for tensor in tensors]
    torch.testing.assert_close(list(torch._foreach_add(tensors, tensors)), doubled)
    torch.testing.assert_close(list(torch._foreach_div(doubled, factor)), tensors)
    torch._foreach_copy_(tensors, doubled)
    torch.testing.assert_close(tensors, doubled)


def test_infinite_gradient_skips_step_and_halves_loss_scale(tiny_backbone, monkeypatch):
    monkeypatch.setattr(optimizer_module, "GROWTH_INTERVAL", 2)
    trainables = build_model(tiny_backbone).trainables
    optimizer = optimizer_module.Optimizer(trainables, "torch", scales_loss=True)
    step_results = []
    for gradient in (1.0, torch.inf, 1.0, 1.0):
        previous_values = [parameter.detach().clone() for parameter in trainables.parameters()]
        for parameter in trainables.parameters():
            parameter.grad = torch.full_like(parameter, gradient)
        optimizer.prepare_step(1e-2, None)
        optimizer.torch_optimizer.step()
        was_updated = not all(map(torch.equal, previous_values, trainables.parameters()))
        step_results.append((was_updated, optimizer.loss_scale.item() / optimizer_module.INITIAL_LOSS_SCALE))
    assert step_results == [(True, 1), (False, 0.5), (True, 0.5), (True, 1)]


def test_single_rank_deepspeed_skips_compilation_and_restores_globals(monkeypatch):
    import deepspeed
    from deepspeed.ops.op_builder.builder import OpBuilder

    def get_deepspeed_globals():
        has_compatible_ops = "__compatible_ops__" in vars(deepspeed.ops)
        return deepspeed.comm.comm.cdb, deepspeed.utils.groups._WORLD_GROUP, has_compatible_ops

    for name in ("load", "jit_load"):
        monkeypatch.setattr(OpBuilder, name, lambda builder, *_, **__: pytest.fail(f"DeepSpeed builds {builder.name}"))
    module = torch.nn.Linear(2, 1)
    original_globals = get_deepspeed_globals()
    with open_process_group():
        group_count = dist.get_pg_count()
        with start_deepspeed_engine(module, torch.optim.SGD(module.parameters(), lr=1)) as engine:
            assert deepspeed.comm.comm.cdb.is_initialized()
            assert engine.data_parallel_group is dist.group.WORLD
            assert dist.get_pg_count() == group_count
            expected_weight = module.weight.detach() - 2
            module.weight.grad = torch.full_like(module.weight, 2)
            engine.allreduce_gradients()  # Neither this nor the step needs the engine's forward or backward pass.
            engine.step()
            assert torch.equal(module.weight, expected_weight)
    assert get_deepspeed_globals() == original_globals
