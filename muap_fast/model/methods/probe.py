"""The probe: nothing adapts the backbone, and only the head trains. The papers call this baseline "ViLT"."""

from muap_fast.config.model import ProbeOptions
from muap_fast.modalities.modality import ALL_MODALITIES
from muap_fast.model.methods.base import PromptMethod


class Probe(PromptMethod, name="probe"):
    Options = ProbeOptions
    has_prompts = False
    max_modalities = len(ALL_MODALITIES)
