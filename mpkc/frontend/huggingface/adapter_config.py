"""Reads PEFT's adapter_config.json, and refuses every setting under which merging would not be exact."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpkc.errors import ModelFileError, UnsupportedError
from mpkc.support.files import read_json_object

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGE_IT_YOURSELF = "merge the adapter with PEFT's merge_and_unload(), and compile the saved model"

# The merge follows these settings.
_FOLLOWED = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
# These settings matter only in training or beside a refused one, or the tensors and the module types say the same.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "eva_config"),
    *("megatron_core", "qalora_group_size", "bias", "fan_in_fan_out"),
}
# PiSSA, OLoRA, LoftQ and other initializations also change the base weights, which the adapter doesn't store.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterConfig:
    folder: Path
    settings: Mapping[str, Any]  # Null settings are left out.

    @property
    def base_model(self) -> str:
        return str(self.settings.get("base_model_name_or_path", ""))

    @property
    def base_revision(self) -> str | None:
        return self.settings.get("revision")

    def rank(self, module: str) -> int:
        return int(self._for_module(module, "rank_pattern", "r"))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = float(self._for_module(module, "alpha_pattern", "lora_alpha"))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def copies(self, module: str) -> bool:
        """Tells whether the adapter has a whole copy of this module, which is then tied to no other."""
        paths = [module.rsplit(".", depth)[0] for depth in range(module.count(".") + 1)]
        return any(path.endswith(name) for path in paths for name in self.settings.get("modules_to_save", []))

    def targets(self, module: str) -> bool:
        """PEFT ignores the LoRA matrices of a module that the config doesn't select."""
        targets = self.settings.get("target_modules", "all-linear")
        if _selects(self.settings.get("exclude_modules", []), module):
            return False
        if isinstance(targets, str):
            return targets == "all-linear" or _selects(targets, module)
        return module in targets or (_selects(targets, module) and self._is_in_chosen_layer(module))

    def _is_in_chosen_layer(self, module: str) -> bool:
        layers = _as_list(self.settings.get("layers_to_transform", []))
        containers = "|".join(_as_list(self.settings.get("layers_pattern") or "[^.]*"))
        match = re.search(rf"(?:^|\.)(?:{containers})\.(?P<layer>\d+)\.", module)
        return not layers or (match is not None and int(match["layer"]) in layers)

    def _for_module(self, module: str, patterns_key: str, key: str) -> Any:
        for pattern, value in self.settings.get(patterns_key, {}).items():
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        return self.settings.get(key, 8)  # This is PEFT's default for both the rank and alpha.


def read_adapter_config(folder: Path) -> AdapterConfig | None:
    """Returns None if the folder holds no adapter."""
    path = folder / ADAPTER_CONFIG
    if not path.exists():
        if (folder / ADAPTER_WEIGHTS).exists():
            raise ModelFileError(f"{folder} has an adapter without its {ADAPTER_CONFIG}; restore that, or remove it")
        return None
    settings = {key: value for key, value in read_json_object(path).items() if value is not None}
    if refused := _refused_settings(settings):
        listed = ", ".join(f"{key} = {json.dumps(settings.get(key))}" for key in refused)
        raise UnsupportedError(
            f"the adapter in {folder} has {listed}, and only plain LoRA is merged; {MERGE_IT_YOURSELF}"
        )
    return AdapterConfig(folder, settings)


def _refused_settings(settings: Mapping[str, Any]) -> list[str]:
    """A setting that isn't known here is refused unless it is switched off, because PEFT keeps adding variants."""
    if settings.get("peft_type") != "LORA":
        return ["peft_type"]
    refused = [key for key, value in settings.items() if value and key not in _FOLLOWED | _WITHOUT_EFFECT]
    if settings.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        refused.append("task_type")
    if settings.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        refused.append("init_lora_weights")
    return refused


def _selects(selection: str | list[str], module: str) -> bool:
    """A string is a regular expression, and a list holds the ends of module paths."""
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in selection)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
