"""The SOAP optimizer, compared with AdamW."""

import torch

from treephrase.neural.soap import Soap


def train_linear_regression(rotated, step_count=200):
    """Fit a linear map from strongly correlated inputs, and return the final loss."""
    torch.manual_seed(0)
    mixing_matrix = torch.logspace(0, -2, 8)[:, None] * torch.linalg.qr(torch.randn(8, 8)).Q
    inputs = torch.randn(64, 8) @ mixing_matrix
    targets = inputs @ torch.randn(8, 5)
    weight = torch.zeros(5, 8, requires_grad=True)
    optimizer = Soap([{"params": [weight], "rotated": rotated}], lr=0.03, betas=(0.9, 0.98), weight_decay=0)
    for _ in range(step_count):
        loss = (inputs @ weight.T - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def test_soap_converges_faster_than_adam_on_correlated_inputs():
    assert train_linear_regression(rotated=True) < train_linear_regression(rotated=False) / 5


def test_soap_equals_adamw_with_one_input():
    torch.manual_seed(0)
    soap_weight, adamw_weight = (torch.ones(3, 1, requires_grad=True) for _ in range(2))
    optimizers = Soap([{"params": [soap_weight], "rotated": True}], lr=0.1), torch.optim.AdamW([adamw_weight], lr=0.1)
    for gradient in torch.randn(60, 3, 1):
        soap_weight.grad = gradient.clone()
        adamw_weight.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(soap_weight, adamw_weight, atol=1e-4, rtol=1e-4)
