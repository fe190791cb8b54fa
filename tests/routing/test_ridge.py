"""Both forms of the ridge regression agree with NumPy's least squares."""

import numpy as np
import pytest
import torch

from mediator_hf.routing import regression
from mediator_hf.routing.regression import Ridge

WIDTH = 12


@pytest.mark.parametrize("step", [1, 2], ids=["all rows", "some rows"])
@pytest.mark.parametrize("rows", [1, WIDTH, WIDTH + 1, 60])
def test_the_weights_minimise_the_noisy_errors_and_their_own_norm(rows, step, monkeypatch):
    monkeypatch.setattr(regression, "ROWS_AT_ONCE", 7)
    draw = np.random.default_rng(rows)
    features, targets = draw.normal(size=(rows, WIDTH)) / 3, draw.normal(size=(rows, 3))
    noise, used = draw.uniform(0.02, 0.2, rows), np.arange(rows) % step == 0
    spread = np.sqrt(noise[used, None])
    system = np.vstack([features[used] / spread, np.eye(WIDTH)])
    wanted = np.vstack([targets[used] / spread, np.zeros((WIDTH, 3))])

    ridge = Ridge(torch.tensor(features).float(), torch.tensor(noise).float(), torch.clone)
    found = ridge.weights(torch.tensor(targets).float().__getitem__, torch.tensor(used))
    assert (ridge.features is None) == (rows > WIDTH)
    np.testing.assert_allclose(found, np.linalg.lstsq(system, wanted, rcond=None)[0].T, atol=1e-4)
