from types import SimpleNamespace

import pynvml
import pytest
import torch

from spacecache.runtime.measure.board import Board, PowerMode, State
from spacecache.runtime.measure.monitor import Monitor
from spacecache.runtime.measure.power import counted_rails
from spacecache.runtime.measure.samples import Sample, mean_watts, summarise_power, summarise_state

CPU = torch.device("cpu")
WATTS = {
    "agx": {"VDD_GPU_SOC": 12, "VDD_CPU_CV": 4, "VIN_SYS_5V0": 5, "VDDQ_VDD2_1V8AO": 1.5, "total": 21},
    "nano": {"VDD_IN": 10, "VDD_CPU_GPU_CV": 4, "VDD_SOC": 2, "total": 10},
}


def reading(monitor):
    monitor.sample()
    return monitor.samples[-1]


def totals(readings):
    return [Sample(time, {"total": watts}, State()) for time, watts in readings]


@pytest.mark.parametrize("kind", WATTS)
@pytest.mark.parametrize("sensor", ["jtop", "ina3221"])
def test_both_sensors_give_every_rail_and_count_each_watt_once(tree, jtop, kind, sensor):
    tree.jetson(kind)
    jtop.refusal = None if sensor == "jtop" else "The jtop.service is not active."
    with Monitor(CPU) as monitor:
        assert (monitor.sensor.name, reading(monitor).watts) == (sensor, WATTS[kind])
    assert jtop.closed == (sensor == "jtop")


def test_supplies_that_are_not_rails_stay_out_of_the_total():
    assert counted_rails(["1-00081", "BAT0", "VDD_GPU_SOC", "VIN_SYS_5V0"]) == ["VDD_GPU_SOC", "VIN_SYS_5V0"]
    assert counted_rails(["VDD_GPU", "VIN", "VIN_SYS_5V0"]) == ["VIN"]


def test_a_service_without_rails_gives_way_to_the_files(tree, jtop):
    tree.jetson().jtop_power = {}
    with Monitor(CPU) as monitor:
        assert monitor.sensor.name == "ina3221"


def test_a_lost_service_leaves_no_reading_behind(tree, jtop):
    tree.jetson()
    with Monitor(CPU) as monitor:
        jtop.crash = BrokenPipeError()
        assert reading(monitor).watts == {}


def test_an_unreadable_rail_gives_no_total_rather_than_a_low_one(tree):
    tree.jetson()
    with Monitor(CPU) as monitor:
        (tree.root / tree.rail_file("curr1_input")).unlink()
        assert set(reading(monitor).watts) == {"VDD_CPU_CV", "VIN_SYS_5V0", "VDDQ_VDD2_1V8AO"}


def test_a_machine_without_sensors_reports_nothing():
    with Monitor(CPU) as monitor:
        sample = reading(monitor)
    assert (monitor.sensor, sample.watts, sample.state) == (None, {}, State())
    assert (monitor.board.is_jetson, monitor.board.power_mode()) == (False, None)


def test_the_board_describes_itself(tree):
    tree.jetson(mode=2)
    board = Board()
    assert (board.name, board.l4t) == ("NVIDIA Jetson agx", "36.4.3")
    assert board.power_mode() == PowerMode(2, "MODE_30W")
    assert board.state() == State(
        {"cpu-thermal": 48.5, "gpu-thermal": 51}, {"cpu": 2201.6, "gpu": 1300.5}, {"devfreq-17000000.gpu": False}, 7
    )


def test_nvml_serves_a_discrete_gpu_and_leaves_out_what_it_lacks(monkeypatch):
    def unsupported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="ab"))
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-ab": 1}.__getitem__,
        "nvmlDeviceGetPowerUsage": lambda gpu: 250500,
        "nvmlDeviceGetTemperature": unsupported,
        "nvmlDeviceGetClockInfo": lambda gpu, clock: 1980,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda gpu: 0x1 | 0x4,  # idle, and at the power cap
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    with Monitor(torch.device("cuda")) as monitor:
        sample = reading(monitor)
    assert (sample.watts["total"], sample.state.celsius, sample.state.megahertz) == (250.5, {}, {"gpu": 1980})
    assert [cause for cause, active in sample.state.throttled.items() if active] == ["gpu power cap"]
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    with Monitor(torch.device("cuda")) as monitor:
        assert monitor.sensor is None


def test_nvml_is_left_alone_on_a_jetson(tree, monkeypatch):
    tree.jetson()
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: 1 / 0)
    with Monitor(torch.device("cuda")) as monitor:
        assert monitor.sensor.name == "ina3221"


def test_energy_is_an_integral_over_the_spans_alone():
    ramp = totals((time, 10 * time) for time in (0, 0.6, 0.7, 0.8, 0.9, 2, 3.5, 5, 6))
    assert mean_watts(ramp, [(0.5, 2.5)])["total"] == pytest.approx(15)
    assert mean_watts(ramp, [(0.5, 1.5), (3, 6)])["total"] == pytest.approx((10 * 1 + 45 * 3) / 4)


def test_joules_are_shared_among_the_frames():
    samples = totals((step / 10, 5 if step < 35 else 20) for step in range(100))
    power = summarise_power(samples, [(4, 8)], idle=(0, 3), frames=200)
    assert (power["joules_per_frame"], power["joules_per_frame_above_idle"]) == pytest.approx((0.4, 0.3))


@pytest.mark.parametrize("span", [(4, 4.1), (4, 20)], ids=["too short", "sensor stopped"])
def test_power_is_absent_without_enough_readings(span):
    assert summarise_power(totals((step / 10, 5) for step in range(100)), [span], (0, 3), 10) is None


def test_throttling_is_counted_within_the_spans():
    samples = [Sample(n, {}, State({"gpu": 40 + n}, {}, {"hot": n > 5, "cap": n == 0}, 3 * n)) for n in range(10)]
    assert summarise_state(samples, [(3.5, 7.5)]) == {
        "celsius": {"gpu": {"min": 44, "mean": 45.5, "max": 47}},
        "clock_mhz": {},
        "throttled_share": 0.5,
        "throttled_by": ["hot"],
        "over_current_events": 9,
    }
