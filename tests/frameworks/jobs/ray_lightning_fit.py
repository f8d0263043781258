"""Lightning 1.6 on ray_lightning's strategy, which hands the trained weights back to the driver."""

import copy
import os

import ray
import torch
from lightning_fit import EPOCHS, OPTIONS, Classifier, loaders, pl
from ray_lightning import RayStrategy

ray.init(include_dashboard=False, num_cpus=2, object_store_memory=100 << 20)
model = Classifier(folder=os.getcwd())
trainer = pl.Trainer(max_epochs=EPOCHS, log_every_n_steps=2, strategy=RayStrategy(num_workers=2))
trainer.fit(copy.deepcopy(model) if OPTIONS.fault == "untrained" else model, *loaders(ranks=2))
torch.save(model.state_dict(), "final.pt")
ray.shutdown()
