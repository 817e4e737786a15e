import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("quick")


def folder_from(variable, what):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to {what}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def data():
    return folder_from("TOOLGYM_DATA", "the folder of real data sets and chat templates")


@pytest.fixture(scope="session")
def bfcl():
    return folder_from("TOOLGYM_BFCL", "the bfcl_eval folder of the unpacked bfcl-eval wheel")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny random model with a tokenizer, as `model=` takes it."""
    from tiny import tiny_model, tiny_tokenizer

    folder = tmp_path_factory.mktemp("model")
    tiny_model(hidden_size=64, intermediate_size=128).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
