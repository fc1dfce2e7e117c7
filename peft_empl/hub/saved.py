import copy
import json
import os
from dataclasses import dataclass, field, fields
from typing import Any

import safetensors
import safetensors.torch
from huggingface_hub import CommitOperationAdd, HfApi
from peft import get_peft_model, set_peft_model_state_dict

from ..adapter import EMPLConfig
from ..adapter.attaching import check_base
from ..adapter.prompts import active_adapter
from ..adapter.records import classes_by_view
from ..adapter.tensors import SAVED_PREFIX, Tensors, checked
from ..adapter.tuner import saved_tensors
from ..backbones import backbone_of
from ..backbones.loading import load_base_model
from .card import Result, render_card
from .files import create_repo, find_file, write_together

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


@dataclass
class SavedAdapter:
    """An adapter apart from any model: what `compose` returns."""

    config: EMPLConfig
    tensors: Tensors = field(repr=False)
    #: For the model card.
    recipe: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    @classmethod
    def load(cls, source: str | os.PathLike[str], revision: str | None = None) -> "SavedAdapter":
        """From a folder or a Hub id. Both files are plain data, and are checked before use."""
        source = os.fspath(source)
        config_file = find_file(source, CONFIG_FILE, revision)
        try:
            config = _parse_config(json.loads(config_file.read_text(encoding="utf-8-sig")))
            tensors = safetensors.torch.load(find_file(source, WEIGHTS_FILE, revision).read_bytes())
            return cls(config, checked(config, tensors))
        except json.JSONDecodeError as error:
            raise ValueError(f"Cannot open {source!r}: its {CONFIG_FILE} is damaged ({error}).") from error
        except safetensors.SafetensorError as error:
            raise ValueError(f"Cannot open {source!r}: its {WEIGHTS_FILE} is damaged ({error}).") from error
        except ValueError as error:
            raise ValueError(f"Cannot open {source!r}: {error}") from error

    @classmethod
    def of_model(cls, model: Any) -> "SavedAdapter":
        """A copy of the model's active adapter."""
        adapter = active_adapter(model)
        config, base = copy.deepcopy(adapter.config), type(backbone_of(model).model)
        config.auto_mapping = {"base_model_class": base.__name__, "parent_library": base.__module__}
        return cls(config, {name: tensor.clone() for name, tensor in saved_tensors(adapter).items()})

    @property
    def classes(self) -> list[str]:
        return [record["label"] for records in classes_by_view(self.config.parts).values() for record in records]

    def load_base_model(self, base_model: Any = None, device: Any = None, dtype: Any = None) -> tuple[Any, Any]:
        """The model that the adapter names, or a copy of it at `base_model`, and its processor."""
        if base_model:
            return load_base_model(os.fspath(base_model), device, dtype)
        if not self.config.base_model_name_or_path:
            raise ValueError("The adapter does not name its base model; pass `base_model`.")
        return load_base_model(self.config.base_model_name_or_path, device, dtype, self.config.revision)

    def attach_to(self, base_model: Any, trainable: bool = False) -> Any:
        """The base model with this adapter, as a `PeftModel`."""
        config = copy.copy(self.config)
        config.inference_mode = not trainable
        check_base(config, backbone_of(base_model))
        config.base_model_name_or_path = None  # the weights match, so PEFT need not warn of another name
        model = get_peft_model(base_model, config)
        set_peft_model_state_dict(model, self.tensors)
        return model.eval()

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write a standard PEFT folder. An adapter that is there stays whole until the new one is."""
        write_together(save_directory, self._files(os.path.basename(os.path.abspath(save_directory))))

    def push_to_hub(
        self,
        repo_id: str,
        private: bool | None = None,
        token: str | None = None,
        commit_message: str | None = None,
        revision: str | None = None,
    ) -> Any:
        """Upload the adapter in one commit, creating the repository if need be."""
        repo_id = create_repo(repo_id, private, token)
        files = [CommitOperationAdd(name, content) for name, content in self._files(repo_id).items()]
        message = commit_message or "Upload a prompt adapter"
        return HfApi(token=token).create_commit(repo_id, files, commit_message=message, revision=revision)

    def _files(self, name: str) -> dict[str, bytes]:
        settings = {**self.config.to_dict(), "inference_mode": True}
        tensors = {SAVED_PREFIX + key: value.contiguous() for key, value in checked(self.config, self.tensors).items()}
        # A setting a line: indenting every token id, as PEFT does, would make the file several times larger.
        lines = [f"  {json.dumps(key)}: {json.dumps(settings[key])}" for key in sorted(settings)]
        return {
            WEIGHTS_FILE: safetensors.torch.save(tensors, metadata={"format": "pt"}),
            CONFIG_FILE: ("{\n" + ",\n".join(lines) + "\n}\n").encode(),
            "README.md": render_card(name, self.config, self.recipe, self.results).encode(),
        }


def _parse_config(settings: Any) -> EMPLConfig:
    if not isinstance(settings, dict) or settings.get("peft_type") != "EMPL":
        raise ValueError("it is not a peft-empl adapter.")
    known = {setting.name for setting in fields(EMPLConfig)}  # a later PEFT may add keys of its own
    config = EMPLConfig(**{key: value for key, value in settings.items() if key in known})
    if config.base is None or not config.parts:
        raise ValueError(f"its {CONFIG_FILE} was not saved from a model.")
    return config
