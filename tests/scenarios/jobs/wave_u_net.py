"""One process with no framework. The workers that it forks for its second epoch freeze."""

import multiprocessing
import os
import time

import audiolib
from anyframework import MOMENT, OUT

SONG = os.path.join(OUT, "song.wav")


def fill(batches):
    while True:
        batches.put(audiolib.load(SONG))  # <- worker


audiolib.save(SONG, bytes(100))
forking = multiprocessing.get_context("fork")
for epoch in (1, 2):
    batches = forking.Queue(4)
    workers = [forking.Process(target=fill, args=(batches,), daemon=True) for _ in range(3)]
    for worker in workers:
        worker.start()
    for _ in range(MOMENT):
        batches.get()
        time.sleep(0.05)
    for worker in workers:
        worker.terminate()
    print(f"finished epoch {epoch}")
    audiolib.play_in_background(1)
