"""What the recipes share: their options, and resumable training on Lightning."""

import argparse
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import harken


def options(description, *, epochs, max_frames, learning_rate):
    """A parser with a recipe's defaults for `fit`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, " (default: %(default)s)"
    add("folder", type=Path, help="holds the data")
    add("output", type=Path, help="takes the model, and the checkpoint that a rerun resumes from")
    add("--epochs", type=int, default=epochs, help="passes over the data" + default)
    add("--max-frames", type=int, default=max_frames, help="input frames in a batch" + default)
    add("--learning-rate", type=float, default=learning_rate, help="at its peak" + default)
    add("--precision", default="32-true", help="Lightning's, such as bf16-mixed" + default)
    add("--devices", type=int, default=1, help="how many to train on" + default)
    return parser


class Training(lightning.LightningModule):
    """Lower ``loss(model, inputs, targets)`` over ``(input, target)`` items."""

    def __init__(self, model, loss, items, *, max_frames, learning_rate):
        super().__init__()
        self.model, self.loss, self.items = model, loss, items
        self.max_frames, self.learning_rate = max_frames, learning_rate

    def train_dataloader(self):
        # Made here, the sampler finds the process group and takes its rank's share.
        lengths = [len(x) for x, _ in self.items]
        sampler = harken.FrameBudgetSampler(lengths, max_frames=self.max_frames)
        return torch.utils.data.DataLoader(
            self.items, batch_sampler=sampler, collate_fn=harken.collate
        )

    def training_step(self, batch):
        loss = self.loss(self.model, *batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, self.learning_rate, (0.9, 0.98), weight_decay=0.05)
        steps = self.trainer.estimated_stepping_batches

        # Unlike OneCycleLR, this follows a resumed run that is given more epochs.
        def one_cycle(step):
            return min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps), 1.0)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, one_cycle)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(model, loss, items, *, output, epochs, precision, devices, **settings):
    """Train from the last finished epoch in ``output``, if any, and save the model there."""
    last = output / "last.ckpt"
    trainer = lightning.Trainer(
        max_epochs=epochs,
        precision=precision,
        devices=devices,
        gradient_clip_val=1.0,
        use_distributed_sampler=False,
        callbacks=[ModelCheckpoint(output, last.stem, enable_version_counter=False)],
        logger=False,
        enable_model_summary=False,
    )
    training, start = Training(model, loss, items, **settings), time.monotonic()
    trainer.fit(training, ckpt_path=last if last.exists() else None)
    if not trainer.is_global_zero:
        raise SystemExit  # One process saves and tests.
    harken.save(model.eval(), output)
    print(f"Trained for {time.monotonic() - start:.0f} s, to step {trainer.global_step}")
    print(f"Saved the model to {output}")


def read_text(path):
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8") from None
