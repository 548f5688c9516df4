"""Settings of `muap audit`. Imports nothing heavy."""

from muap_fast.config.base import define_option
from muap_fast.config.compute import ComputeOptions
from muap_fast.config.data import DatasetOptions
from muap_fast.config.images import BitDepthOptions
from muap_fast.config.training import BackboneOptions


class AuditOptions(BackboneOptions, BitDepthOptions):
    """Audit. With its sections, the settings of `muap audit`."""

    all_rows: bool = define_option(False, "also list the samples that have no issue, after the others")
    dataset: DatasetOptions
    compute: ComputeOptions
