"""Fine-tunes a pretrained language model under DDP, on the text of Python's language reference."""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--tokens", type=int, default=256, help="per rank and step")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    text = " ".join("\n".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    dataset = TensorDataset(tokens.unfold(0, args.tokens, args.tokens))
    loader = DataLoader(dataset, sampler=DistributedSampler(dataset))
    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(args.model).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    if dist.get_rank() == 0:
        print("step 0", flush=True)
    for step, (batch,) in zip(range(1, args.steps + 1), loader, strict=False):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"loss {loss.item():.3f} at step {step}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
