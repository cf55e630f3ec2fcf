import sys

import pytest
from engine_rig import RankPair


@pytest.fixture(scope="session")
def rank_pair(tmp_path_factory):
    ranks = RankPair(tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
