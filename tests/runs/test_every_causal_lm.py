"""With the defaults, each causal LM of the installed transformers trains to the same bits, and skips a NaN."""

from functools import partial

import pytest

from tests.support.causal_lms import MODEL_TYPES, is_moe, small_causal_lm
from tests.support.models import token_batch
from tests.support.training import assert_same, fault, train


def with_mark(model_type):
    marks = [pytest.mark.any_transformers] if is_moe(model_type) else []
    return pytest.param(model_type, marks=marks)


@pytest.mark.parametrize("model_type", list(map(with_mark, MODEL_TYPES)))
def test_it_is_unchanged_and_skips_a_nan(model_type):
    run = partial(train, model=partial(small_causal_lm, model_type), data=partial(token_batch, rows=2))
    try:
        plain = run(2)
    except Exception as error:
        # The families that most people train must not drop out unnoticed.
        assert model_type not in ("llama", "gpt2", "mixtral", "deepseek_v3", "qwen3_moe", "olmoe"), error
        pytest.skip(f"Composer does not train it at this size: {type(error).__name__}")

    # The last step is the bad one, because a skip does not rewind the random numbers of dropout.
    guarded = run(3, guard={}, faults=[fault("nan_loss", 2)], schedulers=None)
    assert_same(guarded, plain)
    assert guarded.timeline == [(2, "nonfinite_loss", "skip")]
