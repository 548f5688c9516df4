# A small study on the demo's generated data. It shows the commands at work, and says nothing about the methods.
title: A quick study of the demo
settings: {epochs: 4, missing: both, missing_rate: 0.7}
grid:
  method:
    Probe: {method: probe}
    MPVR input: {method: mpvr, level: input}
    MuAP head: {method: muap, fusion: head}
baseline: Probe
seeds: [0, 1]
evaluate:
  missing: [text, image, both]
  missing_rate: [0, 0.3, 0.7, 1]
