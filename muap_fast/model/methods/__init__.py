"""Methods: each yields the prompts and weight updates that adapt a frozen backbone. Defining one registers it."""

from pydantic import Field

from muap_fast.config.model import ModelOptions
from muap_fast.model.dense import PromptAttention, WeightUpdate, compute_pretrained_weight
from muap_fast.model.heads import Head
from muap_fast.model.low_rank import LowRankFactors, LowRankTarget
from muap_fast.model.methods import auto, dcp, lora, ma, mora, mpvr, muap, probe
from muap_fast.model.methods.base import PromptMethod, Prompts, get_method_class
from muap_fast.model.methods.embedded_samples import EmbeddedSamples

# These draw no random numbers in a step, so calling them needs no seeding. All are static.
BUILT_IN_METHODS: tuple[type[PromptMethod], ...] = (
    muap.Muap,
    mpvr.Mpvr,
    probe.Probe,
    ma.Ma,
    lora.Lora,
    lora.MuapLora,
    auto.Auto,
    mora.Mora,
    dcp.Dcp,
)

__all__ = [
    "BUILT_IN_METHODS",
    "EmbeddedSamples",
    "Field",
    "Head",
    "LowRankFactors",
    "LowRankTarget",
    "ModelOptions",
    "PromptAttention",
    "PromptMethod",
    "Prompts",
    "WeightUpdate",
    "compute_pretrained_weight",
    "get_method_class",
]
