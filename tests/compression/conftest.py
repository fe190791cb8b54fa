import functools

import pytest


@pytest.fixture(scope="session")
def shallow_pool(tmp_path_factory):
    """shallow_pool(family) is a base of one layer with two fine-tunes, which merge quickly."""
    import tiny
    from saved_inputs import shallow_model

    @functools.cache
    def pool(family):
        folder, base = tmp_path_factory.mktemp(family), shallow_model(family, 1)
        names = ("math", "code")
        return tiny.TinyPool(
            base=tiny.save(base, folder / "base"),
            experts={name: tiny.save(tiny.fine_tuned(base, name), folder / name) for name in names},
            prompts={name: tiny.prompts(name, 8) for name in names},
        )

    return pool
