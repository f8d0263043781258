"""The jobs of the GPU check: `python jobs.py NAME`. Each prints its result as a line of JSON."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

STEPS, FAULT_STEP = 12, 7
WARM_UP_STEPS, TIMED_STEPS, TIMED_S = 12, 160, 12.0


class Block(nn.Module):
    def __init__(self, width: int, adapter: int) -> None:
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.adapter = nn.Sequential()
        if adapter:
            self.adapter.append(nn.Linear(width, adapter, bias=False))
            self.adapter.append(nn.Linear(adapter, 3 * width, bias=False))

    def forward(self, x: Any) -> Any:
        normed = self.norm_1(x)
        mixed = self.attention(normed)
        mixed = mixed + self.adapter(normed) if len(self.adapter) else mixed
        query, key, value = mixed.unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm_2(x))))


class Gpt(nn.Module):
    def __init__(self, words: int, length: int, width: int, layers: int, adapter: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, adapter) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens: Any) -> Any:
        hidden = self.norm(self.blocks(self.words(tokens) + self.positions.weight))
        return nn.functional.linear(hidden, self.words.weight)


class Jobs:
    def __init__(self, device: str, small: bool) -> None:
        self.device, self.small = torch.device(device), small
        self.on_gpu = self.device.type == "cuda"
        torch.manual_seed(0)

    def machine(self) -> dict[str, Any]:
        if self.on_gpu and not torch.cuda.is_available():
            return {"problem": f"torch {torch.__version__} sees none."}
        name = torch.cuda.get_device_name(self.device) if self.on_gpu else "CPU"
        return {"device": name, "torch": str(torch.__version__)}

    def kernel(self) -> dict[str, Any]:
        self_test = importlib.import_module("_tracker_probe.gpu_kernels.self_test")
        if problem := self_test.run(self.device):
            return {"problem": problem}
        launches, speeds = importlib.import_module("_tracker_probe.gpu_kernels.launches"), {}
        locate = importlib.import_module("_tracker_probe.device.plans").locate
        for dtype in (torch.float32, torch.bfloat16):
            tensors = [one.detach() for one in self._gpt(0).to(dtype).parameters()]
            flat = torch.cat([tensor.view(-1) for tensor in tensors])
            summed = self._seconds(flat.sum)
            checked = self._seconds(lambda: launches.checksums(self.device, locate(tensors)))  # noqa: B023
            name = str(dtype).removeprefix("torch.")
            speeds[name] = [flat.nbytes / checked, flat.nbytes / summed]
        return {"bytes_per_s": speeds}

    def _seconds(self, action: Callable[[], Any], times: int = 20) -> float:
        """On the device. It is kept busy while the host issues the work."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        action()
        torch.cuda._sleep(200_000_000)
        start.record()
        for _ in range(times):
            action()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / times

    def _gpt(self, adapter: int) -> Gpt:
        sizes = (256, 16, 64, 2) if self.small else (50257, 1024, 768, 12)
        with self.device:
            return Gpt(*sizes, adapter)

    def gpt2(self, adapter: int = 0) -> dict[str, Any]:
        model = self._gpt(adapter)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not adapter or "adapter" in name)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
        memory = torch.cuda.get_device_properties(self.device).total_memory if self.on_gpu else 0
        shape = (max(1, min(16, memory >> 32)), model.positions.num_embeddings)
        has_bfloat16 = not self.on_gpu or torch.cuda.get_device_capability(self.device)[0] >= 8

        def step() -> None:
            tokens = torch.randint(model.words.num_embeddings, shape, device=self.device)
            with torch.autocast(self.device.type, torch.bfloat16, has_bfloat16):
                scores = model(tokens).flatten(0, 1)
                loss = nn.functional.cross_entropy(scores, tokens.roll(-1, 1).flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(WARM_UP_STEPS):
            step()
        self._synchronize()
        steps, began = 0, time.perf_counter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self._warn_of_waits("warn")
            while steps < (STEPS if self.small else TIMED_STEPS):
                step()
                steps += 1
                if time.perf_counter() - began > TIMED_S:
                    break
            self._warn_of_waits("default")
        self._synchronize()
        waits = sum("called a synchronizing" in str(warning.message) for warning in caught)
        seconds = (time.perf_counter() - began) / steps
        return {"seconds": seconds, "waits": waits / steps, "steps": WARM_UP_STEPS + steps}

    def lora(self) -> dict[str, Any]:
        return self.gpt2(adapter=8)

    def _synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _warn_of_waits(self, mode: str) -> None:
        if self.on_gpu:
            torch.cuda.set_sync_debug_mode(mode)

    def _mlp(self, **options: Any) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(self.device)
        return model, torch.optim.AdamW(model.parameters(), **options)

    def _batch(self) -> Any:
        return torch.randn(8, 16).to(self.device)

    def _step(self, model: Any, optimizer: Any, inputs: Any) -> Any:
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def workers(self) -> dict[str, Any]:
        (model, optimizer), losses = self._mlp(), []
        data = torch.utils.data.TensorDataset(torch.randn(32, 16))
        options: dict[str, Any] = {"pin_memory": self.on_gpu, "multiprocessing_context": "fork"}
        for _ in range(STEPS // 4):
            for (inputs,) in torch.utils.data.DataLoader(data, 8, num_workers=2, **options):
                if self.on_gpu:  # so that values are still on their way at the next fork
                    torch.cuda._sleep(100_000_000)
                inputs = inputs.to(self.device, non_blocking=True)
                losses.append(self._step(model, optimizer, inputs))
        return {"steps": len(losses), "losses": [loss.item() for loss in losses]}

    def graphs(self) -> dict[str, Any]:
        (model, optimizer), inputs = self._mlp(capturable=True), self._batch()
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            losses = [self._step(model, optimizer, inputs) for _ in range(3)]
        with torch.cuda.graph(graph):
            self._step(model, optimizer, inputs)
            time.sleep(3)  # long enough for the heartbeat to take it for a pause
        for _ in range(STEPS):
            graph.replay()
        losses += [self._step(model, optimizer, inputs) for _ in range(3)]
        return {"steps": len(losses), "losses": [loss.item() for loss in losses]}

    def compile(self) -> dict[str, Any]:
        model, optimizer = self._mlp()
        how: Any = {"backend": "aot_eager"} if self.small else {"mode": "reduce-overhead"}
        compiled = torch.compile(model, fullgraph=True, **how)
        losses = [self._step(compiled, optimizer, self._batch()).item() for _ in range(STEPS)]
        return {"steps": len(losses), "losses": losses}

    def overflow(self) -> dict[str, Any]:
        (model, optimizer), losses = self._mlp(), []
        scaler = torch.amp.GradScaler(self.device.type, init_scale=256.0)
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            with torch.autocast(self.device.type, torch.float16):
                loss = model(self._batch()).float().square().mean()
            loss = loss * (1e6 if step == FAULT_STEP else 1.0)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
        return {"steps": STEPS, "losses": losses, "overflows": [FAULT_STEP]}

    def drift(self, hangs: bool = False) -> dict[str, Any]:
        dist.init_process_group("nccl" if self.on_gpu else "gloo")
        model, optimizer = self._mlp()
        wrapped = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(1 + dist.get_rank())
        for step in range(1, STEPS + 1):
            is_faulty = (dist.get_rank(), step) == (1, FAULT_STEP)
            optimizer.zero_grad()
            loss = wrapped(self._batch()).square().mean()
            loss.backward()
            if is_faulty and hangs:  # in place of the all_reduce, it waits for a message
                dist.recv(loss.detach().clone(), 0)
            dist.all_reduce(loss.detach())
            if is_faulty:
                model.get_parameter("2.bias").data[0] += 1e-3
            optimizer.step()
            if hangs and step == 1:  # NCCL connects two ranks at their first message
                (dist.recv if dist.get_rank() else dist.send)(loss.detach(), 1 - dist.get_rank())
            loss.item()
        dist.barrier()
        del wrapped
        dist.destroy_process_group()
        return {"steps": STEPS}

    def hang(self) -> dict[str, Any]:
        return self.drift(hangs=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument(
        "--small", action="store_true", help="tiny models, whose times mean nothing"
    )
    given = parser.parse_args()
    result = getattr(Jobs(given.device, given.small), given.name)()
    if os.environ.get("RANK", "0") == "0":
        print("result", json.dumps(result), flush=True)
