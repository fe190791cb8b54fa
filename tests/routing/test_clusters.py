"""Stored centroids group similar prompts, and never stand for fewer than GROUP of them."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from mediator_hf.routing.clusters import GROUP, group_sums

SEEDED = settings(max_examples=40, deadline=None, derandomize=True)


@SEEDED
@given(st.integers(GROUP, 70), st.integers(1, 20), st.integers(0, 99))
def test_every_stored_centroid_is_a_sum_of_several_prompts(count, most, seed):
    vectors = normalize(torch.randn(count, 128, generator=torch.Generator().manual_seed(seed)))
    shares = group_sums(vectors, most) @ torch.linalg.pinv(vectors)
    torch.testing.assert_close(shares, shares.round(), atol=1e-3, rtol=0)
    assert shares.round().sum(0).tolist() == [1] * count
    assert len(shares) <= most and shares.round().sum(1).min() >= GROUP


def test_similar_prompts_share_a_centroid():
    kinds = torch.eye(16)[:3]
    noise = 0.1 * torch.randn(3 * GROUP, 16, generator=torch.Generator().manual_seed(0))
    centroids = normalize(group_sums(normalize(kinds.repeat(GROUP, 1) + noise), 3))
    assert (centroids @ kinds.T).amax(0).min() > 0.95
