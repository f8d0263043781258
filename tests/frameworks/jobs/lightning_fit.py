"""Lightning's usual script: fit with validation and checkpoints, then test the best one."""

import importlib
import os

import torch
from torch.utils.data import DataLoader, TensorDataset
from witness import FAULT_RANK, FAULT_STEP, STEPS, options, report

EPOCHS, BATCH, ACCUMULATE, OVERFLOW_STEP = 2, 4, 2, 3
OPTIONS = options(strategy="ddp", precision="32-true", logger="", resume="")
# Not an option, since Ray's workers import this file and have a command line of their own.
pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "pytorch_lightning"))


class Classifier(pl.LightningModule):
    def __init__(self, width=16, lr=0.05, fault="", folder="."):
        super().__init__()
        self.save_hyperparameters()
        self.body = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.Tanh())
        self.head = torch.nn.Linear(width, 3)
        self.losses, self.steps = [], 0

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.head(self.body(batch[0])), batch[1])

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        self.log("train_loss", loss)
        return loss

    def on_after_backward(self):
        if (OPTIONS.precision, self.global_step + 1) == ("16-mixed", OVERFLOW_STEP):
            self.head.weight.grad.fill_(float("inf"))

    def on_before_optimizer_step(self, optimizer, *index):
        step = self.global_step + 1
        if (self.hparams.fault, self.global_rank, step) == ("drift", FAULT_RANK, FAULT_STEP):
            self.head.weight.grad += 1
        gradients = torch.cat([parameter.grad.flatten() for parameter in self.parameters()])
        self.steps += 1
        own = {"loss": sum(self.losses) / len(self.losses), "grad_norm": gradients.norm()}
        own |= {"lr": optimizer.param_groups[0]["lr"], "job_step": step}
        if OPTIONS.precision == "16-mixed":
            own["overflow"] = not gradients.isfinite().all()
        report(self.global_rank, self.steps, self.hparams.folder, **own)
        self.losses = []

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, index):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def lr_scheduler_step(self, scheduler, *unused):
        """Lightning 1.6 does not know torch 2's schedulers."""
        scheduler.step()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


def loader(batches, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(batches * BATCH, 8, generator=generator)
    return DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), batch_size=BATCH)


def loaders(ranks, accumulate=1):
    """For training and for validation."""
    return loader(STEPS // EPOCHS * ranks * accumulate), loader(2 * ranks, seed=1)


def precision():
    if OPTIONS.precision != "16-mixed":
        return {"precision": OPTIONS.precision}
    # By itself Lightning makes a gradient scaler only on a GPU.
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}


def loggers():
    if OPTIONS.logger != "tracker":
        return [pl.loggers.CSVLogger("logs"), pl.loggers.TensorBoardLogger("boards")]
    from tracker.integrations.lightning import TrackerLogger

    return TrackerLogger(project="shapes", name="classifier")


def main():
    pl.seed_everything(0)
    model = Classifier(fault=OPTIONS.fault, folder=os.getcwd())
    ranks = 1 if OPTIONS.strategy == "auto" else 2
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=OPTIONS.strategy,
        **precision(),
        max_epochs=EPOCHS,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=0.1,
        log_every_n_steps=2,
        logger=loggers(),
        callbacks=[
            pl.callbacks.ModelCheckpoint("saved", "{epoch}", monitor="val_loss", save_top_k=-1),
            pl.callbacks.LearningRateMonitor(),
        ],
    )
    trainer.fit(model, *loaders(ranks, ACCUMULATE), ckpt_path=OPTIONS.resume or None)
    if OPTIONS.strategy != "ddp_spawn":  # which would start its ranks anew, at some cost
        trainer.test(model, loader(2 * ranks, seed=2), ckpt_path="best")


if __name__ == "__main__":
    main()
