# Each adapter trains once with 70% of images missing. Panel (a) tests it without texts, and (b) without images.
# Our choice, as the paper's text doesn't give them: the test rates, and MPVR's level.
title: "The grid of MuAP's Figure 6: one training pattern, other test patterns"
needs: the directory of Hateful Memes
settings: {plots: all, prompt_init: authors, missing: image, missing_rate: 0.7}
grid:
  method:
    MPVR input: {method: mpvr, level: input}
    MuAP head: {method: muap, fusion: head}
    MuAP cross: {method: muap, fusion: cross}
seeds: [0, 1, 2]
evaluate:
  missing: [text, image]
  missing_rate: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]
