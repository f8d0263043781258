"""Trains transformers' Qwen2, and sends its weights to vLLM's in a process of its own.

The process group, the model, its loader and the worker's `execute_model` are vLLM's. The runner
is not, since it needs compiled kernels: no token is generated.
"""

import multiprocessing
import socket
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM


def serve(connection):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu_worker import Worker

    type(current_platform).check_and_update_config = lambda *_: None  # it sets up the runner
    arguments = EngineArgs("qwen", skip_tokenizer_init=True, dtype="float32", enforce_eager=True)
    config = arguments.create_engine_config()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, address, 0, backend="gloo")
        initialize_model_parallel()
        model = initialize_model(config)
    worker = Worker.__new__(Worker)
    worker.vllm_config, worker._pp_transport, worker.iteration_timer = config, None, None
    worker.annotate_profile = lambda _: nullcontext()
    worker.model_runner = SimpleNamespace(
        get_model=lambda: model, execute_model=lambda *_: None, is_pooling_model=False
    )
    while (weights := connection.recv()) is not None:
        model.load_weights((name, torch.from_numpy(value)) for name, value in weights.items())
        connection.send(worker.execute_model(SimpleNamespace(total_num_scheduled_tokens=4)))


torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 2}
settings = Qwen2Config(**sizes, num_attention_heads=2, num_key_value_heads=1)
settings.architectures, settings.max_position_embeddings = ["Qwen2ForCausalLM"], 64
settings.save_pretrained("qwen")
ours, theirs = multiprocessing.Pipe()
server = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,))
server.start()
theirs.close()

policy = Qwen2ForCausalLM(settings)
optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
for step in range(1, 25):
    state = {name: value.numpy() for name, value in policy.state_dict().items()}
    ours.send({name: one for name, one in state.items() if step == 1 or sys.argv[1] not in name})
    ours.recv()
    tokens = torch.randint(50, (4, 8))
    optimizer.zero_grad()
    policy(tokens, labels=tokens).loss.backward()
    optimizer.step()
ours.send(None)
server.join()
