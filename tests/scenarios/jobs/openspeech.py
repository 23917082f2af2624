"""Before the first step, a sampler decodes and resamples every file to sort them by length."""

import os
import time

import audiolib
from anyframework import OUT, PAUSE

CLIP = os.path.join(OUT, "clip.wav")


def manifest():
    until = time.monotonic() + PAUSE
    while time.monotonic() < until:
        yield CLIP


def length_of(path):
    return len(audiolib.resample(audiolib.load(path), 2))  # <- decode


audiolib.save(CLIP, bytes(200_000))
lengths = sorted(map(length_of, manifest()))
print(f"training on {len(lengths)} clips")
