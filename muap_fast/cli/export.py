"""The `muap export` command."""

import argparse

import muap_fast
from muap_fast.config.base import format_flag
from muap_fast.config.inference import LoadOptions
from muap_fast.config.presets import ENCODER_SETTINGS

SUMMARY = "write an ONNX model, with scripts that serve it without torch, or LoRA factors for peft"
USAGE = "muap export RUN --output DIR [flags]"
LOCATION_SETTINGS = ("backbone", *ENCODER_SETTINGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="run directory or hub id of the adapter")
    parser.add_argument("--output", required=True, metavar="DIR", help="directory for the exported files")
    parser.add_argument(
        "--format",
        choices=("onnx", "peft"),
        default="onnx",
        help="onnx is the whole model, and peft is only its LoRA factors (default: onnx)",
    )
    parser.add_argument(
        "--precision",
        choices=("fp32", "fp16", "int8"),
        default="fp32",
        help="of the ONNX model's weights; int8 is refused if it costs over half a point on validation (default: fp32)",
    )
    parser.add_argument(
        "--val", metavar="FILE", help="labeled table to check int8 on (default: the run's validation samples)"
    )
    for name in LOCATION_SETTINGS:
        parser.add_argument(format_flag(name), metavar="DIR", help=LoadOptions.model_fields[name].description)


def run_command(arguments: argparse.Namespace) -> None:
    locations = {name: getattr(arguments, name) for name in LOCATION_SETTINGS}
    output_directory = muap_fast.export(
        arguments.run,
        arguments.output,
        format=arguments.format,
        precision=arguments.precision,
        val=arguments.val,
        **locations,
    )
    if arguments.format == "peft":
        print(f"Exported the LoRA factors to {output_directory}. The classifier head is not included.")
    else:
        print(f"Exported to {output_directory}. Its requirements.txt lists the packages that its scripts need.")
