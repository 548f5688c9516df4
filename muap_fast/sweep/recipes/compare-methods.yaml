# Six methods on one dual encoder, each with its own defaults. Training and test share the rate, so every point is a run.
# The published scores that a report quotes for the three benchmarks are at a rate of 0.7, and on
# `--backbone openai/clip-vit-base-patch16`.
title: The probe, MPVR, MuAP, DCP, LoRA and MoRA over missing rates
needs: the directory of your data, or of MM-IMDb, Food-101 or Hateful Memes
settings: {backbone: google/siglip-base-patch16-224, missing: both}
grid:
  missing_rate: [0.3, 0.5, 0.7, 0.9]
  method:
    Probe: {method: probe}
    MPVR: {method: mpvr}
    MuAP: {method: muap}
    DCP: {method: dcp}
    LoRA: {method: lora}
    MoRA: {method: mora}
baseline: Probe
seeds: [0, 1, 2]
