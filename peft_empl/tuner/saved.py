import copy
import json
import os
import warnings
from dataclasses import dataclass, field, fields
from typing import Any

import safetensors
import safetensors.torch
from peft import get_peft_model, set_peft_model_state_dict

from ..adapter.card import Card, is_on_hub
from ..adapter.files import find_file, save_adapter, upload
from ..adapter.formats import SAVED_PREFIX, Tensors, checked_tensors, read, write
from ..adapter.starting import check_base
from ..adapter.state import AdapterState
from ..backbones import backbone_of
from ..backbones.loading import load_base_model
from . import EMPLConfig

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
MODEL_CONFIG_FILE = "config.json"


@dataclass
class SavedAdapter:
    """An adapter in its saved form, apart from any model: what `compose`, `add` and `edit` return."""

    config: EMPLConfig
    tensors: Tensors = field(repr=False)
    card: Card = field(default_factory=Card, repr=False)

    @classmethod
    def of(cls, state: AdapterState, card: Card | None = None) -> "SavedAdapter":
        values, tensors = write(state)
        return cls(EMPLConfig(**values), tensors, card or Card())

    @classmethod
    def load(cls, source: str | os.PathLike[str], revision: str | None = None) -> "SavedAdapter":
        """From a folder or a Hub id. Both files are plain data, and are checked before use."""
        source = os.fspath(source)
        config_file = find_file(source, CONFIG_FILE, revision)
        try:
            config = _parse_config(json.loads(config_file.read_text(encoding="utf-8-sig")))
            tensors = safetensors.torch.load(find_file(source, WEIGHTS_FILE, revision).read_bytes())
            return cls(config, checked_tensors(vars(config), tensors))
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"Cannot open {source!r}: its {CONFIG_FILE} is damaged ({error}).") from error
        except safetensors.SafetensorError as error:
            raise ValueError(f"Cannot open {source!r}: its {WEIGHTS_FILE} is damaged ({error}).") from error
        except ValueError as error:
            raise ValueError(f"Cannot open {source!r}: {error}") from error

    @property
    def state(self) -> AdapterState:
        return read(vars(self.config), self.tensors)

    @property
    def classes(self) -> list[str]:
        return [name.label for classes in self.state.views.values() for name in classes.names]

    def load_base_model(
        self, base_model: Any = None, device: Any = None, dtype: Any = None, text_layers: bool = True
    ) -> tuple[Any, Any]:
        """The model that the adapter names, or a copy of it at `base_model`, and its processor."""
        if base_model:
            return load_base_model(os.fspath(base_model), device, dtype, None, text_layers)
        if not self.config.base_model_name_or_path:
            raise ValueError("The adapter does not name its base model; pass `base_model`.")
        return load_base_model(self.config.base_model_name_or_path, device, dtype, self.config.revision, text_layers)

    def dtype_for(self, asked: Any) -> Any:
        """Format 1 and its head keep their scores, so for them the default is float32."""
        is_old = self.config.format_version == 1 or any(evidence.recipe is None for evidence in self.state.evidence)
        return "float32" if asked is None and is_old else asked

    def attach_to(self, base_model: Any, trainable: bool = False) -> Any:
        """The base model with this adapter, as a `PeftModel`."""
        config = copy.copy(self.config)
        config.inference_mode = not trainable
        check_base(backbone_of(base_model), *config.checked())
        config.base_model_name_or_path = None  # the weights match, so PEFT need not warn of another name
        model = get_peft_model(base_model, config)
        set_peft_model_state_dict(model, self.tensors)
        return model.eval()

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write a standard PEFT folder. An adapter that is there stays whole until the new one is."""
        save_adapter(save_directory, self._files(), self._card)

    def push_to_hub(
        self,
        repo_id: str,
        private: bool | None = None,
        token: str | None = None,
        commit_message: str | None = None,
        revision: str | None = None,
    ) -> Any:
        """Upload the adapter in one commit, creating the repository and the branch if need be."""
        if not is_on_hub(base := self.config.base_model_name_or_path):
            warnings.warn(
                f"The adapter gives its base model as {base!r}, which is no Hub id. That is published with it, and "
                "others will have to pass `base_model`.",
                stacklevel=2,
            )
        message = commit_message or "Upload a prompt adapter"
        return upload(repo_id, self._files(), self._card, message, private, token, revision)

    def _card(self, name: str) -> str:
        return self.card.render(name, self.state)

    def _files(self) -> dict[str, bytes]:
        settings = {**self.config.to_dict(), "inference_mode": True}
        tensors = checked_tensors(settings, self.tensors)
        # A setting a line: indenting every token id, as PEFT does, would make the file several times larger.
        lines = [f"  {json.dumps(key)}: {json.dumps(settings[key])}" for key in sorted(settings)]
        return {
            WEIGHTS_FILE: safetensors.torch.save(
                {SAVED_PREFIX + key: value.contiguous() for key, value in tensors.items()}, metadata={"format": "pt"}
            ),
            CONFIG_FILE: ("{\n" + ",\n".join(lines) + "\n}\n").encode(),
        }


def load_unless_base_model(source: str | os.PathLike[str], revision: str | None = None) -> SavedAdapter | None:
    """None where the folder or Hub id is a model's, with no adapter."""
    try:
        find_file(os.fspath(source), CONFIG_FILE, revision)
    except FileNotFoundError as no_adapter:
        try:
            find_file(os.fspath(source), MODEL_CONFIG_FILE, revision)
        except FileNotFoundError:
            raise no_adapter from None
        return None
    return SavedAdapter.load(source, revision)


def _parse_config(settings: Any) -> EMPLConfig:
    if not isinstance(settings, dict) or settings.get("peft_type") != "EMPL":
        raise ValueError("it is not a peft-empl adapter.")
    if settings.get("task_type") is not None:  # PEFT's own check cannot take every JSON value
        raise ValueError("`task_type` must be None.")
    known = {setting.name for setting in fields(EMPLConfig)}  # a later PEFT may add keys of its own
    config = EMPLConfig(**{key: value for key, value in settings.items() if key in known})
    if config.base is None or not config.parts:
        raise ValueError(f"its {CONFIG_FILE} was not saved from a model.")
    return config
