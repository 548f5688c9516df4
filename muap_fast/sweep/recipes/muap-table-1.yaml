# The main comparison, in the paper's order. The paper gives VisualBERT and Ma et al. a line each, so those two columns
# are our readings. --backbone takes a local ViLT, a local VisualBERT, or both.
title: "The grid of MuAP's Table 1: seven methods with 70% missing"
needs: the directories of MM-IMDb, Food-101 and Hateful Memes, or some of them
settings: {plots: all, prompt_init: authors, missing_rate: 0.7}
grid:
  missing: [image, both, text]
  method:
    ViLT: {method: probe}
    MPVR input: {method: mpvr, level: input}
    MPVR attention: {method: mpvr, level: attention}
    VisualBERT: {method: probe, backbone: uclanlp/visualbert-vqa-coco-pre}
    Ma et al.: {method: ma}
    MuAP head: {method: muap, fusion: head}
    MuAP cross: {method: muap, fusion: cross}
baseline: MPVR input
seeds: [0, 1, 2]
