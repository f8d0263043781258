"""Ray Train's usual script. The driver makes the model, and takes the trained weights back."""

import os
import tempfile

import ray
import ray.train.torch
import torch
from witness import FAULT_RANK, FAULT_STEP, STEPS, options, report

OPTIONS = options(loop="torch")
FOLDER = os.getcwd()


def torch_loop(config):
    rank = ray.train.get_context().get_world_rank()
    wrapped = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.Adam(wrapped.parameters(), lr=config["lr"])
    torch.manual_seed(rank)
    for step in range(1, STEPS + 1):
        if (OPTIONS.fault, rank, step) == ("crash", FAULT_RANK, FAULT_STEP):
            raise ValueError("a bad batch")
        inputs = torch.randn(4, 8)
        loss = torch.nn.functional.cross_entropy(wrapped(inputs), inputs[:, :3].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        report(rank, step, FOLDER, loss=loss.item())
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if (rank, step) == (0, STEPS):
                torch.save({"state_dict": model.state_dict()}, f"{folder}/checkpoint.ckpt")
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"train_loss": loss.item()}, checkpoint=checkpoint)


def lightning_loop(config):
    from lightning_fit import EPOCHS, loaders, pl
    from ray.train import lightning

    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        strategy=lightning.RayDDPStrategy(),
        plugins=[lightning.RayLightningEnvironment()],
        callbacks=[lightning.RayTrainReportCallback()],
        enable_checkpointing=False,
    )
    lightning.prepare_trainer(trainer).fit(model, *loaders(ranks=2))


if OPTIONS.loop == "torch":
    loop = torch_loop
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
else:
    from lightning_fit import Classifier

    loop, model = lightning_loop, Classifier(folder=FOLDER)

if os.environ["RAY_ADDRESS"] == "local":
    ray.init(include_dashboard=False, num_cpus=2, object_store_memory=100 << 20)
result = ray.train.torch.TorchTrainer(
    loop,
    train_loop_config={"lr": 0.05},
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=f"{FOLDER}/results"),
).fit()
if OPTIONS.fault != "untrained":
    model.load_state_dict(torch.load(f"{result.checkpoint.path}/checkpoint.ckpt")["state_dict"])
torch.save(model.state_dict(), "final.pt")
ray.shutdown()
