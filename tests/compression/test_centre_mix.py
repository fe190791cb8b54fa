"""The centre lies where it is nearest to the base and the experts together."""

import pytest
import torch

from mediator_hf.compression.centres import centre_mix


def test_a_heavy_expert_does_not_pull_the_centre():
    generator = torch.Generator().manual_seed(0)
    shared = torch.randn(500, generator=generator)
    light = [shared + 0.05 * torch.randn(500, generator=generator) for _ in range(3)]
    vectors = [*light, 30 * torch.randn(500, generator=generator)]
    mix = torch.tensor(centre_mix(vectors, "auto", base_is_expert=True))
    assert (mix[1:] @ torch.stack(vectors) - shared).norm() < 0.1 * shared.norm()


@pytest.mark.parametrize(("likeness", "stays"), [(0.3, True), (10, False)])
def test_beside_an_adapter_the_centre_leaves_the_base_only_for_fine_tunes_much_alike(
    likeness, stays
):
    shared, *changes = torch.randn(4, 500, generator=torch.Generator().manual_seed(0))
    vectors = [*(likeness * shared + change for change in changes), torch.zeros(500)]
    median = centre_mix(vectors, "median", base_is_expert=True, has_adapters=True)
    assert median[0] < 1
    found = centre_mix(vectors, "auto", base_is_expert=True, has_adapters=True)
    assert found == ([1, 0, 0, 0, 0] if stays else median)
