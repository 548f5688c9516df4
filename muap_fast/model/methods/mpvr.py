"""MPVR (Lee et al., 2023): an independent prompt for each missing case."""

import torch
from torch import nn

from muap_fast.config.model import MpvrOptions
from muap_fast.errors import ConfigError
from muap_fast.model.methods.base import PromptMethod, Prompts, make_initial_prompt
from muap_kernels.dispatch.dispatcher import KernelDispatcher

# Under --prompt-init authors, the position of the ones for the complete, text-missing and image-missing case.
POSITIONS_OF_ONES = (0, 2, 1)


class Mpvr(PromptMethod, name="mpvr"):
    Options = MpvrOptions

    def __init__(self, options: MpvrOptions, width: int) -> None:
        super().__init__(options, width)
        self.level = options.level
        offsets = [0]
        if self.level == "attention":
            if options.prompt_length % 2:
                raise ConfigError("--level attention needs an even --prompt-length: half are keys, and half values")
            offsets.append(options.prompt_length // 2)
        prompts = [
            make_initial_prompt(options, width, [offset + position for offset in offsets])
            for position in POSITIONS_OF_ONES
        ]
        self.table = nn.Parameter(torch.stack(prompts))

    def forward(self, run: KernelDispatcher) -> Prompts:
        return Prompts(self.table)
