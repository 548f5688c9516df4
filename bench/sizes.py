"""The amount of work in each benchmark: on a GPU, on a CPU, and in the tests of the benchmarks."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class BenchmarkSize:
    vilt_config: dict[str, int] = field(default_factory=dict)  # overrides of ViLT-B/32's `ViltConfig`
    siglip_config: dict[str, int] = field(default_factory=dict)  # overrides for both towers of SigLIP-B/16
    prompt_layers: int = 6  # on ViLT
    compile_backend: str = "inductor"
    batch_size: int
    siglip_batch_size: int
    batch_count: int  # distinct batches, which the steps cycle through
    warmup_step_count: int
    round_step_count: int
    round_count: int
    # Epochs over which the host time is measured, and again the kernel time. A CPU has 0: it is both host and device.
    breakdown_epoch_count: int
    run_sample_counts: tuple[int, int, int]  # training, validation and test samples of a whole run
    run_epoch_count: int
    encoding_row_count: int
    matmul_size: int  # the side of the square matrices that measure the peak matmul rate


_TINY_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 16,
}

SIZES = {
    "gpu": BenchmarkSize(
        batch_size=256,
        siglip_batch_size=32,
        batch_count=4,
        warmup_step_count=8,  # Every shape occurs twice, which is when the engine captures a CUDA graph.
        round_step_count=8,
        round_count=5,
        breakdown_epoch_count=8,
        run_sample_counts=(8500, 500, 1000),
        run_epoch_count=20,
        encoding_row_count=16_384,
        matmul_size=8192,
    ),
    "cpu": BenchmarkSize(
        batch_size=8,
        siglip_batch_size=8,
        batch_count=7,  # Batches of 8 vary widely in length, so each round gets new ones.
        warmup_step_count=1,
        round_step_count=2,
        round_count=3,
        breakdown_epoch_count=0,
        run_sample_counts=(16, 4, 4),
        run_epoch_count=1,
        encoding_row_count=64,
        matmul_size=2048,
    ),
    "tiny": BenchmarkSize(
        vilt_config=_TINY_CONFIG | {"num_hidden_layers": 3},
        siglip_config=_TINY_CONFIG | {"num_hidden_layers": 4},
        prompt_layers=2,
        compile_backend="aot_eager",
        batch_size=8,
        siglip_batch_size=8,
        batch_count=2,
        warmup_step_count=1,
        round_step_count=1,
        round_count=1,
        breakdown_epoch_count=1,
        run_sample_counts=(16, 4, 4),
        run_epoch_count=1,
        encoding_row_count=16,
        matmul_size=128,
    ),
}
