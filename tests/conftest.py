import functools
import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and tests run side by side
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """`model_folder("lfm2")` is the path of a small random model with its tokenizer."""
    import tiny

    return functools.cache(lambda name="qwen2": tiny.save_model(tmp_path_factory.mktemp(name), name))
