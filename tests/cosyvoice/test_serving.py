"""`lockstep serve` with CosyVoice."""

import numpy as np
import pytest

import lockstep
from lockstep.tools.core.errors import UsageError
from tests.cosyvoice.test_texts import roomy
from tests.tools.served import check_a_crowd, heard, served

pytestmark = pytest.mark.slow


def calls(shop):
    voice = lockstep.Voice.load(pretrained=shop.pretrained, device="cpu")
    with served("--pretrained", shop.pretrained) as client:
        check_a_crowd(client, voice, ["abcd.", "Ab. Cd."], "own")
        expected = voice.speak("abcd.", instruct="Slowly.", speed=0.5).samples  # Its only voice is alloy too.
        np.testing.assert_allclose(
            heard(client, "abcd.", instructions="Slowly.", speed=0.5), expected, atol=1e-4
        )
    (shop.pretrained / "spk2info.pt").unlink()
    with pytest.raises(UsageError, match="Give a prompt"), served("--pretrained", shop.pretrained):
        pass


@pytest.mark.parametrize("kind", ["stand-in", 3])
def test_callers_get_what_each_gets_alone(shop_of, tmp_path, kind):
    assert roomy(shop_of(kind), tmp_path / "shop").launch(calls, 1).codes == [0]
