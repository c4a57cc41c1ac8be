"""An export of llm-foundry is named by the path at which a user finds it. Nothing here is uploaded."""

from types import SimpleNamespace

import pytest
from composer import Time, Timestamp
from llmfoundry.callbacks import HuggingFaceCheckpointer

from composer_lossguard.libraries.savers import Saver


def export_path(batch, **options):
    """Return the path of what `hf_checkpointer` saves at this batch of 4."""
    callback = HuggingFaceCheckpointer(save_interval="2ba", **options)
    state = SimpleNamespace(
        run_name="run",
        timestamp=Timestamp(batch=batch),
        max_duration=Time.from_batch(4),
        dataloader_len=4,
        get_elapsed_duration=lambda: batch / 4,
    )
    return Saver(callback, state, logger=None).next_path()


@pytest.mark.parametrize("place", ["local", "s3://bucket", "gs://bucket", "azure://container", "dbfs:/Volumes/a/b/c"])
def test_an_export_lies_in_the_folder_that_the_user_named(place):
    assert export_path(2, save_folder=place + "/{run_name}") == f"{place}/run/huggingface/ba2"


def test_a_last_export_that_is_only_registered_has_no_path():
    options = {"save_folder": "saved", "mlflow_registered_model_name": "model"}
    assert export_path(4, **options) == "saved/huggingface/ba4"
    assert export_path(2, **options, final_register_only=True) == "saved/huggingface/ba2"
    assert export_path(4, **options, final_register_only=True) is None
