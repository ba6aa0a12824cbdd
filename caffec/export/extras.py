"""The libraries that only an extra installs."""

import importlib
from types import ModuleType

from caffec.diagnostics import Diagnostic


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f'pip install "caffec[{extra}]"'
        raise Diagnostic("missing-extra", f"this needs {module.split('.')[0]}: {error}", help=advice) from error
