"""Adds the settings of PEFT's adapters, such as LoRA's rank, to the config, whatever the loop."""

from __future__ import annotations

import sys
from typing import Any

from ...instrument import Instrument
from .describer import Describer
from .values import plain


class Peft(Instrument):
    name = "peft"

    def on_modules(self, modules: list[Any], placements: Any) -> None:
        if "peft" not in sys.modules:
            return
        found: dict[str, Any] = {}
        for module in modules:
            # The first is LoRA's and its kin's, the second that of prompt tuning.
            for attribute in ("peft_config", "_peft_config"):
                if isinstance(adapters := vars(module).get(attribute), dict):
                    found.update(adapters)
        if found:
            # Under the name and in the shape that the Trainer gives to W&B.
            self.probe.instrument(Describer).suggest({"peft_config": plain(found)})
