"""A callable's exception may quote a URL with credentials, which must not reach messages or logs."""

import numpy as np
import pytest

from fissure.engine import InputError, evaluate


def test_url_credentials_and_token_are_redacted(monkeypatch):
    monkeypatch.setenv("FISSURE_TOKEN", "SECRET3")

    def predict(batch):
        raise ValueError("403 for https://me:SECRET1@example.invalid/predict?key=SECRET2&a=1 with SECRET3")

    with pytest.raises(InputError, match=r"example\.invalid/predict") as error_info:
        evaluate(predict, np.zeros((2, 8, 8, 3), np.uint8))
    assert "SECRET" not in str(error_info.value)
