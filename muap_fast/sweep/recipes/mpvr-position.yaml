# Which of ViLT's 12 layers get prompts: ever more from the first, and then six that start ever later.
# Our choice, as MPVR's slides don't give them: the ranges, the data set, the level and the missing pattern.
title: "After MPVR's ablation: which layers get prompts"
needs: a data set; the recipe is meant for MM-IMDb
settings: {plots: all, prompt_init: authors, method: mpvr, level: input, missing: both, missing_rate: 0.7}
grid:
  layers:
    0 to 1: {first_prompt_layer: 0, prompt_layers: 2}
    0 to 3: {first_prompt_layer: 0, prompt_layers: 4}
    0 to 5: {first_prompt_layer: 0, prompt_layers: 6}
    0 to 8: {first_prompt_layer: 0, prompt_layers: 9}
    0 to 11: {first_prompt_layer: 0, prompt_layers: 12}
    2 to 7: {first_prompt_layer: 2, prompt_layers: 6}
    4 to 9: {first_prompt_layer: 4, prompt_layers: 6}
    6 to 11: {first_prompt_layer: 6, prompt_layers: 6}
seeds: [0, 1, 2]
