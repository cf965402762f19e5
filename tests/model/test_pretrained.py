"""Reading and writing Hugging Face folders."""

import numpy as np
import pytest
import synthetic

from tandem_rl.console import UserError
from tandem_rl.model import families, pretrained


@pytest.mark.parametrize(
    "change, name",
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
    ],
)
def test_unsupported_models_are_refused_by_name(change, name):
    with pytest.raises(UserError, match=name):
        families.read(synthetic.SHAPES["tiny"] | change)


def test_both_config_styles_give_the_same_rope():
    old = families.read(synthetic.SHAPES["tiny"] | {"rope_theta": 256, "rope_scaling": None})
    new = families.read(synthetic.SHAPES["tiny"] | {"rope_parameters": {"rope_theta": 256}})
    assert old.frequencies == new.frequencies == pytest.approx([2.0**-i for i in range(8)])


def test_sharded_files_round_trip_and_damage_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "SHARD_BYTES", 20000)
    source = pretrained.Pretrained(str(tiny))
    source.export(tmp_path, source.tensors(), "float32")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    np.testing.assert_equal(
        dict(pretrained.Pretrained(str(tmp_path)).tensors()), dict(source.tensors())
    )
    shards[1].write_bytes(shards[1].read_bytes()[:-9])
    with pytest.raises(UserError, match=shards[1].name):
        dict(pretrained.Pretrained(str(tmp_path)).tensors())
