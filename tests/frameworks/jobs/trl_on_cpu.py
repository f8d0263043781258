"""Lets Accelerate shard on a CPU, in a rank that was forked with TRL already imported."""

import sys

import safetensors.torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

_set_up = AcceleratorState.__init__


def _set_up_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
    """Accelerate ignores the plugin on a CPU. This is what it does with one on a GPU."""
    _set_up(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        if state.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(state.mixed_precision)
        state.fsdp_plugin = fsdp_plugin
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP


AcceleratorState.__init__ = _set_up_with_fsdp

# Under `tracker run`, the probe wraps these before any library imports them by name.
for _name, _module in list(sys.modules.items()):
    if _name.startswith(("accelerate.", "peft.", "transformers.")):
        for _alias in ("safe_save_file", "safe_load_file", "save_file", "load_file"):
            if _alias in vars(_module):
                setattr(_module, _alias, getattr(safetensors.torch, _alias.removeprefix("safe_")))
