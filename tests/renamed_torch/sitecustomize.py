"""With this folder on PYTHONPATH, torch is a later release: the names in RENAMED_IN_TORCH differ in all its source."""

import os
import re
from importlib.machinery import SourceFileLoader

NAMES = os.environ["RENAMED_IN_TORCH"].split()
PATTERN = re.compile(rf"\b({'|'.join(NAMES)})\b")
usual = SourceFileLoader.get_code


def get_code(loader, module):
    if module.partition(".")[0] == "torch":
        source = loader.get_data(loader.path).decode()
        if any(name in source for name in NAMES):
            return compile(PATTERN.sub(r"\1_v2", source), loader.path, "exec", dont_inherit=True)
    return usual(loader, module)


SourceFileLoader.get_code = get_code
