import pytest

from lockstep.frontend.speaker.encoder import SpeakerEncoder
from tests.frontend.corpora import make_rows


@pytest.fixture
def rows(tmp_path):
    return make_rows(tmp_path)


@pytest.fixture(scope="session")
def encoder():
    return SpeakerEncoder.load("untrained")
