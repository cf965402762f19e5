import pytest

from tandem_rl.addons.charts import Charts

pytestmark = pytest.mark.peers


def test_tensorboard_reads_the_log_across_a_full_disk_and_a_resume(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    charts = Charts(tmp_path, None)
    for step in (1, 2, 3, 4):
        with pytest.MonkeyPatch.context() as patch:
            if step == 2:
                patch.setattr(type(tmp_path), "open", lambda *x: open("/dev/full", "ab"))  # noqa: SIM115
            charts.add({"step": step, "reward": step, "loss": None})
    assert "the run goes on" in capsys.readouterr().err
    Charts(tmp_path, redone_from=4).add({"step": 4, "reward": 9})  # reads no history
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward")
    assert [(event.step, event.value) for event in events] == [(1, 1), (3, 3), (4, 9)]
