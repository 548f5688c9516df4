"""Compiles every kernel for a mock GPU, and prints the properties of its machine code as JSON.

`test_ahead_of_time` runs this module with the compute capability as its argument. A model with the hidden size of
ViLT-B runs training steps in bf16, so the kernels are specialized on the arguments that the launchers pass in practice.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton

from bench.mock_gpu import MockGpu
from muap_kernels.dispatch import hardware, launching
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.ops.attention import ATTENTION
from muap_kernels.ops.attention_backward import ATTENTION_BACKWARD
from muap_kernels.ops.mlp import MLP
from muap_kernels.ops.offset_dropout import OFFSET_DROPOUT
from tests.support import tiny
from tests.support.operands import OperandFactory
from tests.support.parity import ParityInputs, build_executor, build_model

BACKBONE_SIZES = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "num_hidden_layers": 4}
# Matches the opcode and operands of a barrier, TMA or matrix instruction.
SYNCHRONIZATION_PATTERN = r"\b((?:SYNCS|BAR|UTMA|[HQ]GMMA|WARPGROUP|USETMAXREG|FENCE|MEMBAR)\S*)([^;]*);"


class KernelRecorder:
    """Records each kernel that is loaded, with the name of the first implementation that launched it."""

    def __init__(self):
        self.implementation_name = None
        self.entries_by_hash = {}
        self._load_kernel = launching._load_kernel

    def load_kernel(self, kernel):
        compiled = self._load_kernel(kernel)
        self.entries_by_hash.setdefault(compiled.hash, (compiled, self.implementation_name))
        return compiled


RECORDER = KernelRecorder()


class ExhaustiveDispatcher(KernelDispatcher):
    """Launches every kernel of an operation, and returns the result of the last."""

    def __call__(self, operation, *args):
        for name, launch in operation.get_kernels(*args).items():
            RECORDER.implementation_name = name
            result = launch(*args)
        return result


def extract_protocol(disassembly):
    """Returns the barrier, TMA and matrix instructions in order, without registers and with the mbarriers numbered."""
    instructions = []
    for opcode, operand_text in re.findall(SYNCHRONIZATION_PATTERN, disassembly):
        generic_opcode = re.sub(r"[HQ](GMMA\.\d+x\d+).*", r"\1", opcode)  # FP8 and bf16 have the same tiles.
        instructions.append((generic_opcode, re.findall(r"0x\w+|gsb0", operand_text)))
    addresses = sorted({operands[0] for opcode, operands in instructions if opcode.startswith("SYNCS")})
    names_by_address = {address: f"mbarrier{index}" for index, address in enumerate(addresses)}

    lines = []
    for opcode, operands in instructions:
        named_operands = [names_by_address.get(operand, operand) for operand in operands]
        lines.append(" ".join([opcode, *named_operands]))
    return lines


def inspect_kernel(kernel, implementation_name, directory):
    """Disassembles the compiled `kernel` in `directory`, and returns its resource usage and opcodes."""
    cubin_path = directory / "kernel.cubin"
    cubin_path.write_bytes(kernel.asm["cubin"])
    tools = triton.knobs.nvidia
    usage = subprocess.check_output([tools.cuobjdump.path, "--dump-resource-usage", cubin_path], text=True)
    disassembly = subprocess.check_output([tools.nvdisasm.path, "-c", cubin_path], text=True, stderr=subprocess.DEVNULL)
    opcodes = re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]+)", disassembly)
    return {
        "name": kernel.name,
        "implementation": implementation_name,
        "uses_fp8": "e4m3" in kernel.asm["ptx"],
        "shared_memory_bytes": kernel.metadata.shared,
        "warp_count": kernel.metadata.num_warps,
        "register_count": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instruction_count": len(opcodes),
        "opcodes": sorted(set(opcodes)),
        "protocol": extract_protocol(disassembly) if implementation_name.startswith("gluon") else None,
    }


def build_models(directory, supports_fp8):
    backbone = tiny.write_backbone(directory / "backbone", **BACKBONE_SIZES)
    variants = [{"fusion": "head"}, {"fusion": "cross", "dropout": 0.1}, {"method": "mpvr", "level": "attention"}]
    if supports_fp8:
        variants += [{"fp8": True}, {"fp8": True, "dropout": 0.1, "first_prompt_layer": 1}]
    return [build_model(backbone, precision="bf16", prompt_length=16, **variant) for variant in variants]


def run_training_step(dispatcher, model, text_lengths):
    missing_mask = [index % 3 for index in range(len(text_lengths))]
    inputs = ParityInputs.from_random(text_lengths, missing_mask)
    executor = build_executor(model)
    executor._run_without_side_effects(dispatcher, inputs.pack_batch(executor), training=True)


def launch_dual_encoder_variants(dispatcher, supports_fp8):
    """Launches the activations, the causal mask and MoRA's dropout, which only CLIP and SigLIP use."""
    factory = OperandFactory("cpu", torch.bfloat16)
    for offset in (None, torch.ones(768)):
        dispatcher(OFFSET_DROPOUT, factory.make_normal(7, 768), offset, factory.make_dropout(7, 0.1))
    for activation in ("gelu_tanh", "quick_gelu"):
        up = factory.make_linear(3072, 768, activation=activation)
        for dropout_rate, save_grad in [(0, False), (0, True), (0.1, True)]:
            dispatcher(MLP, factory.make_normal(7, 768), up, factory.make_dropout(7, dropout_rate), save_grad)

    fp8_scales = [None, torch.ones(7)] if supports_fp8 else [None]
    for prefix_kv in (None, factory.make_normal(3, 16, 512)):
        arguments = (factory.make_normal(7, 3 * 512), factory.make_varlen([7], causal=True), 8, prefix_kv)
        output = dispatcher(ATTENTION, *arguments)
        for fp8_scale in fp8_scales:
            dispatcher(ATTENTION_BACKWARD, *arguments, output, factory.make_normal(7, 512), None, fp8_scale)


def main(capability):
    supports_fp8 = capability >= hardware.HOPPER_CAPABILITY
    dispatcher = ExhaustiveDispatcher(torch.device("cpu"), use_triton=True)
    with tempfile.TemporaryDirectory() as directory:
        models = build_models(Path(directory), supports_fp8)
        MockGpu(capability)
        launching._load_kernel = RECORDER.load_kernel
        for model in models:
            run_training_step(dispatcher, model, [5, 9, 30])
        launch_dual_encoder_variants(dispatcher, supports_fp8)
        initial_count = len(RECORDER.entries_by_hash)

        # Triton specializes on integers that are 1 or multiples of 16, so these batches vary the counts that way.
        for model in models:
            for text_lengths in ([4], [20] * 16, [7, 3]):
                run_training_step(dispatcher, model, text_lengths)
        kernels = [inspect_kernel(kernel, name, Path(directory)) for kernel, name in RECORDER.entries_by_hash.values()]
    print(
        json.dumps({"triton": triton.__version__, "recompiled_count": len(kernels) - initial_count, "kernels": kernels})
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
