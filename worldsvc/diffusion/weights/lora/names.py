"""From the name of a tensor in a LoRA's file to the parameter that it changes."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

_WRAPPERS = re.compile(r"^((base_model|model|diffusion_model|pipe|dit|_orig_mod)\.|lora_unet_+|lora_transformer_)+")
_KOHYA_ENCODERS = {"lora_te1_": "text_encoder.", "lora_te2_": "text_encoder_2.", "lora_te3_": "text_encoder_2."}
_ADAPTER = r"(\.\w+)?"  # PEFT may keep its adapter's name, such as `default`.
# By the end of a name: what the tensor is, and which of its layer's parameters it changes.
_ENDINGS = {
    rf"\.(lora_A{_ADAPTER}|lora[._]down|(lora_linear_layer\.)?down)\.weight$": ("down", ".weight"),
    rf"\.(lora_B{_ADAPTER}|lora[._]up|(lora_linear_layer\.)?up)\.weight$": ("up", ".weight"),
    rf"\.lora_B{_ADAPTER}\.bias$": ("up bias", ".bias"),
    r"\.alpha$": ("alpha", ".weight"),
    r"(?<=modulation)\.diff$|(?<=scale_shift_table)\.diff$": ("difference", ""),
    r"\.diff$": ("difference", ".weight"),
    r"\.diff_b$": ("difference", ".bias"),
    r"\.diff_m$": ("difference", ".modulation"),
}


class Key(NamedTuple):
    network: str
    layer: str
    role: str
    parameter: str


class ParameterIndex:
    """A model's parameters, by their own names and by diffusers', with dots or with kohya's underscores."""

    def __init__(self, networks: Mapping[str, nn.Module], rename: Callable[[str], str]) -> None:
        self._by_network = {
            network: {
                _spelling(spelled): parameter
                for name, parameter in module.named_parameters(remove_duplicate=False)
                for spelled in (name, rename(name))
            }
            for network, module in networks.items()
        }

    def read_key(self, name: str) -> Key | None:
        """What a tensor's name says, or None if no LoRA has such a name. With no network, it means the transformer."""
        name = re.sub(r"^lora_te[123]_", lambda prefix: _KOHYA_ENCODERS[prefix[0]], name)
        network, _, inner = name.removeprefix("base_model.model.").partition(".")
        if network not in self._by_network and network != "transformer":
            network = "transformer"
            inner = name
        for ending, (role, parameter) in _ENDINGS.items():
            if match := re.search(ending, inner):
                layer = _WRAPPERS.sub("", inner[: match.start()])
                return Key(network, layer, role, layer + parameter)
        return None

    def pairs(self, names: Iterable[str]) -> dict[tuple[str, str], dict[str, str]]:
        """By network and layer, the name of each part of its pair."""
        pairs: dict[tuple[str, str], dict[str, str]] = {}
        for name in names:
            if (key := self.read_key(name)) and key.role != "difference":
                pairs.setdefault((key.network, key.layer), {})[key.role] = name
        return pairs

    def is_for_an_encoder(self, name: str) -> bool:
        key = self.read_key(name)
        return key is not None and key.network.startswith("text_encoder") and bool(self.find(key, False))

    def find(self, key: Key, is_for_either_expert: bool) -> dict[str, Tensor]:
        """The parameter in each network that the key means."""
        networks = [key.network]
        if is_for_either_expert and key.network == "transformer":
            networks.append("transformer_2")
        found = {network: self._by_network.get(network, {}).get(_spelling(key.parameter)) for network in networks}
        return {network: parameter for network, parameter in found.items() if parameter is not None}


def _spelling(name: str) -> str:
    """Some encoders have a first level that files leave out, or had one in older releases of transformers."""
    return _WRAPPERS.sub("", name).replace(".", "_").removeprefix("text_model_")
