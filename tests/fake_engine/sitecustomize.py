"""With this folder on PYTHONPATH, any `paged` command runs its real code on the fake engine, with no torch."""

import sys

import fake_engine

sys.modules["paged_inference_engine.engine"] = fake_engine
