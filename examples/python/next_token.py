"""Prints the likeliest tokens after a text: next_token.py MODEL TEXT"""

import sys

import numpy as np

import moerun

model = moerun.Model(sys.argv[1])
logits = model.logits(sys.argv[2])[-1]
weights = np.exp(logits - logits.max())
for token in np.argsort(-logits)[:5]:
    print(f"{weights[token] / weights.sum():.3f}\t{model.detokenize([token])!r}")
