"""vLLM and SGLang: when an engine takes weights or an adapter, and when it uses them.

Their passes replay CUDA graphs, which call no module, and their weights are unmapped while they
sleep. So they are read only as a worker begins a batch.
"""

from __future__ import annotations

from typing import Any

from ..instruments.copies.instrument import Copies
from ..process_log import group_rank, launcher_rank
from .adapter import Adapter


class InferenceEngine(Adapter):
    """Updates that go through the model's `load_weights` are seen without it."""

    title = ""
    _adapters = 0

    def hook(self, module: Any) -> None:
        if module.__name__.endswith(".parallel_state"):
            self._wrap(module, ("init_distributed_environment",), before=self._joining)
        else:
            self.hook_engine(module)

    def hook_engine(self, module: Any) -> None:
        raise NotImplementedError

    def _joining(self, *args: Any, **kwargs: Any) -> None:
        """Its workers would otherwise be taken for the ranks of a restarted job."""
        if self.probe.log.rank is None and not (group_rank() or launcher_rank()):
            self.probe.log.is_engine = True

    def _wrap(self, holder: Any, names: tuple[str, ...], **hooks: Any) -> None:
        """Those that this version has."""
        for name in names:
            if name in vars(holder):
                self.probe.wrap_plain(self, holder, name, **hooks)

    def _runs(self, model: Any) -> None:
        copies = self.probe.instrument(Copies)
        self.probe.guard.run(copies.name, copies.engine_runs, model, self.title, self._adapters)

    def _loaded(self, _: Any, holder: Any, /, *args: Any, **kwargs: Any) -> None:
        copies = self.probe.instrument(Copies)
        self.probe.guard.run(copies.name, copies.refreshed, self.model_of(holder))

    def _adapter_loaded(self, *args: Any, **kwargs: Any) -> None:
        self._adapters += 1

    def model_of(self, holder: Any) -> Any:
        return holder.get_model()


class Vllm(InferenceEngine):
    name = "vllm"
    title = "vLLM"
    modules = (
        "vllm.distributed.parallel_state",
        "vllm.v1.worker.gpu_worker",
        "vllm.lora.worker_manager",
    )

    def hook_engine(self, module: Any) -> None:
        if hasattr(module, "WorkerLoRAManager"):  # a request may name an adapter, too
            self._wrap(module.WorkerLoRAManager, ("_load_adapter",), after=self._adapter_loaded)
        else:
            self._wrap(module.Worker, ("execute_model",), before=self._executing)
            self._wrap(module.Worker, ("reload_weights", "update_weights"), after=self._loaded)

    def _executing(self, worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> None:
        if scheduler_output.total_num_scheduled_tokens:
            self._runs(worker.get_model())


class Sglang(InferenceEngine):
    name = "sglang"
    title = "SGLang"
    modules = (
        "sglang.srt.distributed.parallel_state",
        "sglang.srt.model_executor.model_runner",
        "sglang.srt.model_executor.model_runner_components.weight_updater",
    )

    def hook_engine(self, module: Any) -> None:
        # Earlier versions have the updates on the runner.
        is_runner = module.__name__.endswith("model_runner")
        holder = module.ModelRunner if is_runner else module.WeightUpdater
        sources = ("disk", "tensor", "ipc", "distributed")
        updates = tuple(f"update_weights_from_{source}" for source in sources)
        self._wrap(holder, updates, after=self._loaded)
        adapters = ("load_lora_adapter", "load_lora_adapter_from_tensors")
        self._wrap(holder, adapters, after=self._adapter_loaded)
        self._wrap(holder, ("forward",), before=self._forwarding)

    def model_of(self, holder: Any) -> Any:
        return holder.model if hasattr(holder, "model") else holder.get_model()

    def _forwarding(self, runner: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> None:
        if not (runner.is_draft_worker or forward_batch.forward_mode.is_idle()):
            self._runs(runner.model)
