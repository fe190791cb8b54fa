"""Shorten the text that measures an adapter."""

import pytest


@pytest.fixture(autouse=True)
def short_text(request, monkeypatch):
    """Sampling that text is most of a tiny export's time."""
    if "whole_text" not in request.fixturenames:
        monkeypatch.setattr("mediator_hf.exporting.adapter_loss.TOKENS", 8)


@pytest.fixture
def whole_text():
    """Keep the text's usual length, in a test that checks the figure that is measured on it."""
