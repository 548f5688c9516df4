# Training and test share the rate, so every point is a run.
# Our choice, as the paper's text doesn't give them: the five rates, and MPVR's level.
title: "The grid of MuAP's Figure 3: trained and tested at each missing rate"
needs: the directory of Hateful Memes
settings: {plots: all, prompt_init: authors}
grid:
  missing: [image, both, text]
  missing_rate: [0.1, 0.3, 0.5, 0.7, 0.9]
  method:
    ViLT: {method: probe}
    MPVR input: {method: mpvr, level: input}
    MuAP head: {method: muap, fusion: head}
    MuAP cross: {method: muap, fusion: cross}
seeds: [0, 1, 2]
