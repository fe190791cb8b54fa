"""Provide tiny merges whose deltas all have one encoding."""

import pytest


@pytest.fixture(scope="session")
def encoded(tiny_merge, shared_folder):
    """encoded(encoding, family) is a shared folder. The encoding "auto" is that recipe's mix."""
    import tiny
    from oracles import with_random_deltas

    def folder(encoding, family):
        if encoding == "auto":
            return tiny_merge("auto", family)
        source = tiny_merge("lossless", family)
        if encoding == "whole":
            return source

        def build(place):
            with_random_deltas(source, place / "copy", encoding, tiny.base_model(family))

        return shared_folder(("encoded", encoding, family), build) / "copy"

    return folder
