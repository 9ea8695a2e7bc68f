import numpy as np

from mobilefit.quantization.logit_check import find_correlation_error

LOGITS = np.random.default_rng(0).normal(size=(16, 10))


def test_logit_check_ignores_logits_below_int8_range():
    assert (
        find_correlation_error(LOGITS.clip(min=0), np.where(LOGITS > 0, LOGITS, 1e3 * LOGITS[::-1].clip(max=0))) is None
    )


def test_logit_check_reports_correlation_and_threshold():
    assert "is -1.00, below 0.5" in find_correlation_error(-LOGITS.clip(-1, 1), LOGITS.clip(-1, 1))
