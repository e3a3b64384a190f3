"""Validation of a device string."""

import pytest
import torch

from covlib import CovlibError
from covlib.io.inference import check_device


def test_available_device_is_returned(device):
    assert check_device(device) == torch.device(device)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpu", "must be cpu, cuda or cuda:N; got 'gpu'"),
        ("", "got ''"),
        ("cuda:-1", "got 'cuda:-1'"),
        ("cuda:256", "got 'cuda:256'"),
        ("cuda:1", "is cuda:1, and torch .* finds 1 CUDA devices"),
        ("meta", "is meta, which torch cannot use"),
    ],
)
def test_invalid_or_missing_device_is_reported_without_a_flag(name, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(CovlibError, match=message) as raised:
        check_device(name)
    assert "--" not in str(raised.value)
