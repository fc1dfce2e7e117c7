"""Optional dependencies."""

import os
import sys
from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """An optional dependency, with its telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # OpenVINO then uses a stub
    try:
        return import_module(module)
    except ImportError as error:
        raise ValueError(f"This needs {module}: run `pip install 'peft-empl[{extra}]'`.") from error
