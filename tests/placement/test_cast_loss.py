import pytest
import torch

from lightning_devguard.placement.cast_loss import cast_loss_warning


def verdict(tensor, dtype):
    finding = cast_loss_warning("x", "x", tensor, dtype, by_column=True)
    return finding and finding.message


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ordinary_data_gives_no_warning(dtype):
    healthy = [
        torch.randn(64, 3, 32, 32),
        torch.rand(1000, 10) * 100,
        torch.randint(256, (64, 100)).float(),
        torch.full((9, 9), torch.finfo().min).triu(1),
        torch.tensor([float("nan"), float("inf"), 0.0]),
        torch.empty(0, 3),
    ]
    assert [verdict(tensor, dtype) for tensor in healthy] == [None] * len(healthy)


def test_each_kind_of_loss_is_reported():
    assert "up to 1e+05 become infinite" in verdict(torch.tensor([1.0, 1e5]), torch.float16)
    assert "up to 1e-12 all become 0" in verdict(torch.tensor(1e-12), torch.float16)
    assert "1000 distinct values become" in verdict(1 - torch.linspace(1e-4, 0.02, 1000), torch.bfloat16)
    table = torch.randn(64, 5)
    table[:, 3] = 48.85 + torch.linspace(0, 0.1, 64)
    assert "in column 3, 64 distinct values become" in verdict(table, torch.bfloat16)
