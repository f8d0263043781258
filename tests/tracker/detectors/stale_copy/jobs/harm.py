"""Does to a copy all that a watch on its calls could break, and prints what comes of it."""

import copy
import io
import pickle

import torch
from torch import nn
from torch._dynamo.testing import CompileCounter


class Block(nn.Module):
    """With a `__call__` of its own, as the layers of transformers have."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def __call__(self, x):
        return super().__call__(x)

    def forward(self, x):
        return self.inner(x)

    def update_weights(self, source):
        self.inner.weight.lerp_(source.inner.weight, 0.5)


torch.manual_seed(0)
attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
model, counter = nn.Sequential(Block(), attention), CompileCounter()
eager, other = copy.deepcopy(model).eval(), copy.deepcopy(model[0])
compiled = torch.compile(other, backend=counter, fullgraph=True)
forward = torch.compile(model[0], backend=counter, fullgraph=True)
target = copy.deepcopy(model[0])
follow = torch.compile(lambda: target.update_weights(model[0]), backend=counter, fullgraph=True)
optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(2, 3, 8)
for _ in range(4):
    with torch.no_grad():
        eager.load_state_dict(model.state_dict())
        follow()
        print(target(x).sum().item())
        mapped = torch.func.vmap(eager[0])
        print(eager(x).sum().item(), compiled(x).sum().item(), mapped(x).sum().item())
    optimizer.zero_grad()
    attention(forward(x)).square()[..., 0].sum().backward()
    optimizer.step()
torch.jit.save(torch.jit.trace(eager[0].inner, x), io.BytesIO())
torch.jit.script(eager[1])
print(counter.frame_count, b"tracker" in pickle.dumps(eager), sorted(vars(copy.deepcopy(eager))))
