# Each part of the multi-step schedule is left out in turn.
title: "The grid of MuAP's Table 2: the schedule's parts, head fusion"
needs: the directory of Hateful Memes
settings: {plots: all, prompt_init: authors, fusion: head, missing: image, missing_rate: 0.7}
grid:
  tuning:
    All phases: {}
    No single stage: {text_step: false, image_step: false}
    No text step: {text_step: false}
    No image step: {image_step: false}
    No KL: {kl_text: 0, kl_image: 0}
seeds: [0, 1, 2]
