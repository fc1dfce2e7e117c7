"""What PEFT sees. Importing this package registers the method."""

from peft import mapping

from ..adapter.storage.config import EMPLConfig, EMPLType
from ..forking import release_threads_before_forks
from .model import EMPLModel

# `register_peft_method` accepts only the members of `PeftType`.
mapping.PEFT_TYPE_TO_CONFIG_MAPPING[EMPLType.EMPL] = EMPLConfig
mapping.PEFT_TYPE_TO_TUNER_MAPPING[EMPLType.EMPL] = EMPLModel
mapping.PEFT_TYPE_TO_PREFIX_MAPPING[EMPLType.EMPL] = EMPLModel.prefix

# Not in the package's root, which the command line imports without torch.
release_threads_before_forks()

__all__ = ["EMPLConfig"]
