"""Train the digit model with dynamic chunks, and print digits as their frames arrive.

Run it from the project's root: python -m examples.live_digits
"""

import random

import jiwer
import torch

import harken
from examples import digits

VOCABULARY = [f"{digit} " for digit in range(10)]


def main(steps=1200, utterances=300):
    random.seed(0)
    torch.manual_seed(0)
    train, test = digits.load_recordings()
    model = digits.train_model(
        train, steps, harken.WindowSampler(sizes=(1, 16), left_chunks=(4, 16))
    )
    features, said = digits.draw_batch(test, utterances)

    captions = harken.Captions(model, VOCABULARY, blank=10, window=harken.Window.chunked(4, 8))
    longest = int(features.lengths.argmax())
    print("said", *said[longest])
    for time, frame in enumerate(features.unbind()[longest].split(1)):
        if text := captions.push(frame):
            print(f"  frame {time:3}: {text}")
    print(f"  the end:   {captions.flush()}\n\n| Latency, frames | Digit error |\n| ---: | ---: |")

    def report(latency, logits):
        heard = harken.ctc_greedy(logits, blank=10)
        texts = ([" ".join(map(str, item)) for item in side] for side in (said, heard))
        print(f"| {latency} | {jiwer.wer(*texts):.1%} |")

    for size in (1, 2, 4, 8, 16):
        stream = harken.stream(model, window=harken.Window.chunked(size, 32 // size))
        report(stream.latency, stream.step(features, final=True)[0])
    with torch.no_grad():
        report("offline", model(features))


if __name__ == "__main__":
    main()
