# MPVR's slides go down to a length of 1, which only the input level allows.
# Our choice, as they don't give them: the other lengths, the data set and the missing pattern.
title: "After MPVR's ablation: prompt length"
needs: a data set; the recipe is meant for MM-IMDb
settings: {plots: all, prompt_init: authors, method: mpvr, level: input, missing: both, missing_rate: 0.7}
grid:
  prompt_length: [1, 2, 4, 8, 16, 32]
seeds: [0, 1, 2]
