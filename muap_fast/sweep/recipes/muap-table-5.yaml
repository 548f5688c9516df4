# The paper's lambda_v is kl_image, and its lambda_t is kl_text.
title: "The grid of MuAP's Table 5: the two KL weights"
needs: the directory of Hateful Memes
settings: {plots: all, prompt_init: authors, fusion: head, missing: image, missing_rate: 0.7}
grid:
  kl_image: [0.3, 0.4, 0.5, 0.6]
  kl_text: [0.4, 0.5, 0.6, 0.7]
seeds: [0, 1, 2]
