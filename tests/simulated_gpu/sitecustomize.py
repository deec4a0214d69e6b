"""With this folder on PYTHONPATH, a Python process gets the simulated operators as soon as it has imported torch."""

import importlib.util
import sys


class AfterTorch:
    is_finding = False

    def find_spec(self, name, path, target=None):
        if name != "torch" or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        load = spec.loader.exec_module

        def load_and_extend(module):
            load(module)
            importlib.import_module("cuda_only")

        spec.loader.exec_module = load_and_extend
        return spec


sys.meta_path.insert(0, AfterTorch())
