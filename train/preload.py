"""What the fork server imports, once for all CPU ranks."""

import gc
import importlib
import os

os.environ["DS_ACCELERATOR"] = "cpu"
gc.disable()  # imports make much that lasts and little garbage
for name in (".run.loop", ".run.job", "torch._dynamo"):
    importlib.import_module(name, __package__)
gc.freeze()
gc.enable()
