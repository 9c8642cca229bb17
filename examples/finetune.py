"""Fine-tune the top of a CTC or transducer checkpoint on your own recordings.

    python -m examples.finetune FOLDER OUTPUT --model nvidia/parakeet-ctc-0.6b

FOLDER holds tables as for examples.recognize. Frames are samples. For data to try it on, see
LibriSpeech (Panayotov et al., 2015, CC BY 4.0) at https://www.openslr.org/12, and lowercase its
transcripts.
"""

import torch

import harken
from examples import recipe, recognize


@torch.no_grad()
def mean_loss(model, items):
    return sum(recognize.loss(model, *harken.collate([item])).item() for item in items) / len(items)


def main(arguments=None):
    parser = recipe.options(__doc__, epochs=3, max_frames=320_000, learning_rate=1e-4)
    parser.add_argument("--model", default="nvidia/parakeet-ctc-0.6b", help="a folder or hub name")
    parser.add_argument("--layers", type=int, default=2, help="how many top layers to train")
    settings, train, test = recognize.parse(parser, arguments)

    # It stays in eval mode: small batches would spoil the statistics of its batch norms.
    model = harken.load(name := settings.pop("model"))
    if not isinstance(model, harken.CTCRecognizer | harken.TransducerRecognizer):
        raise SystemExit(f"--model must be a CTC recognizer or a transducer, and {name} is not")
    model.requires_grad_(False)
    head = model.joiner if isinstance(model, harken.Transducer) else model.head
    for part in [head, *list(reversed(model.encoder.blocks))[: settings.pop("layers")]]:
        part.requires_grad_(True)

    items = recognize.encode(model, train)
    before = mean_loss(model, watched := items[:16])
    recognize.report(model, test)
    recipe.fit(model, recognize.loss, items, **settings)
    after = mean_loss(model, watched)
    print(f"Loss on {len(watched)} training recordings: {before:.4f} before, {after:.4f} after")
    recognize.report(model, test)


if __name__ == "__main__":
    main()
