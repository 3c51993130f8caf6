from dataclasses import replace

import pytest

from optica import OpticaPipeline


@pytest.fixture(scope="session")
def _loaded_bundled_pipeline():
    return OpticaPipeline.from_pretrained(device="cpu")


@pytest.fixture
def bundled_pipeline(_loaded_bundled_pipeline):
    """A new CPU pipeline of the bundled model. Its modules are shared, so do not modify them."""
    return replace(_loaded_bundled_pipeline)
