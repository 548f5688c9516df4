# The report draws this as a heat map.
title: "The grid of MuAP's Figure 7: prompt length, cross fusion"
needs: the directory of Hateful Memes
settings: {plots: all, prompt_init: authors, fusion: cross, missing_rate: 0.7}
grid:
  missing: [image, text, both]
  prompt_length: [4, 8, 12, 16, 20, 24]
seeds: [0, 1, 2]
