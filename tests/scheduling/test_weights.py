import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tandem_rl.scheduling import weights

import comms


@pytest.mark.parametrize("dtype, bits", [(ml_dtypes.bfloat16, np.uint16), (np.float32, np.uint32)])
@given(data=st.data())
def test_a_delta_restores_every_bit(dtype, bits, data):
    special = np.array([0.0, -0.0, np.nan, -np.nan, np.inf], dtype).view(bits).tolist()
    values = st.sampled_from(special) | st.integers(0, np.iinfo(bits).max)
    old = data.draw(arrays(bits, (2, data.draw(st.integers(1, 900))), elements=values))
    new = old.copy()
    for at, value in data.draw(st.dictionaries(st.integers(0, old.size - 1), values)).items():
        new.flat[at] = value
    kept = old.copy()
    message = weights.difference("w", old.view(dtype), new.view(dtype))
    assert sum(array.nbytes for array in message.arrays.values()) <= new.nbytes
    np.testing.assert_array_equal(comms.patched(old.view(dtype), message).view(bits), new)
    np.testing.assert_array_equal(old, kept)


def test_a_delta_on_the_wrong_base_is_caught():
    old = np.zeros(1000, np.float32)
    with pytest.raises(ConnectionError, match="checksum"):
        comms.patched(old + 1, weights.difference("w", old, old))


def test_publishing_computes_nothing_and_each_delta_is_computed_once(monkeypatch):
    publisher, computed, versions = (
        weights.Publisher({}),
        [],
        [weights.Recipient(0) for _ in range(2)],
    )
    monkeypatch.setattr(
        weights, "difference", lambda name, *x: computed.append(name) or weights.whole(name, x[1])
    )
    for version in (0, 1):
        publisher.publish(version, {"w": np.full(9, version, np.float32)})
    sending = [publisher.catch_up(has) for has in versions]
    assert not computed
    assert [len(list(messages)) for messages in sending] == [2, 2]
    assert (computed, versions) == (["w"], [weights.Recipient(1)] * 2)
