"""Save and resume. After the load, any wait for the device is an error."""

import torch
from world import batch, network

device = torch.device("cuda")
inputs = batch(device, 0)
for is_resume in (False, True):
    model = network(device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    if is_resume:
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.cuda.set_sync_debug_mode("error")
    for _ in range(4):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    if not is_resume:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
