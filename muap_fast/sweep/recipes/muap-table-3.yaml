# Each adapter trains once, on complete samples, and is then tested at four rates.
title: "The grid of MuAP's Table 3: trained complete, tested without texts"
needs: the directory of Hateful Memes
settings: {plots: all, prompt_init: authors, missing: none}
grid:
  method:
    ViLT: {method: probe}
    MPVR input: {method: mpvr, level: input}
    MuAP head: {method: muap, fusion: head}
    MuAP cross: {method: muap, fusion: cross}
seeds: [0, 1, 2]
evaluate:
  missing: [text]
  missing_rate: [0.1, 0.3, 0.5, 0.7]
