import types

import pytest

from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.engine import devices


@pytest.mark.parametrize(
    "count, workers, expected",
    [(1, 1, [0]), (2, 1, [1]), (8, 1, [4, 5, 6, 7]), (4, 0, [0, 1, 2, 3])],
)
def test_local_workers_get_other_gpus_than_the_trainer_when_there_are_any(count, workers, expected):
    gpus = [types.SimpleNamespace(id=i, platform="gpu") for i in range(count)]
    assert [d.id for d in devices.trainer_devices(gpus, Config(local_workers=workers))] == expected
    assert devices.worker_devices(gpus, Config(worker_index=0), 0) == gpus[:1]
    with pytest.raises(UserError, match="beyond"):
        devices.worker_devices(gpus, Config(worker_index=count), count)
