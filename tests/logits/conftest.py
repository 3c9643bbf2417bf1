import pytest


@pytest.fixture(autouse=True)
def reduced_by_chunks_at_any_lazy_size(monkeypatch):
    """Most of these tests have logits that are only just large enough to be lazy."""
    monkeypatch.setattr("lazybwd.logits.analysis.layers.IN_EAGER_FACTOR", 1)
