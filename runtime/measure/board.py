"""What Linux says of the board: its release, power mode, temperatures, clocks and throttling. It only reads."""

import re
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path("/")
# Cooling devices that act by lowering a clock, unlike a fan.
_THROTTLES = re.compile(r"cpufreq|devfreq|throttle")


@dataclass(frozen=True)
class PowerMode:
    number: int
    name: str


@dataclass(frozen=True)
class State:
    """One moment. Whatever the machine does not report is left out."""

    celsius: dict[str, float] = field(default_factory=dict)
    megahertz: dict[str, float] = field(default_factory=dict)
    throttled: dict[str, bool] = field(default_factory=dict)  # by cause
    over_current_events: int | None = None  # since boot; each slows the clocks for a moment

    def __or__(self, other: "State") -> "State":
        return State(
            self.celsius | other.celsius,
            self.megahertz | other.megahertz,
            self.throttled | other.throttled,
            self.over_current_events,
        )


class Board:
    def __init__(self) -> None:
        self.root = ROOT
        self.name = read_text(ROOT / "sys/firmware/devicetree/base/model") or None
        release = re.match(r"# R(\d+) \(release\), REVISION: ([\d.]+)", read_text(ROOT / "etc/nv_tegra_release"))
        self.l4t = f"{release[1]}.{release[2]}" if release else None
        thermal = ROOT / "sys/class/thermal"
        self._zones = {read_text(zone / "type"): zone / "temp" for zone in sorted(thermal.glob("thermal_zone*"))}
        coolers = {read_text(cooler / "type"): cooler / "cur_state" for cooler in thermal.glob("cooling_device*")}
        self._throttles = {name: path for name, path in coolers.items() if _THROTTLES.search(name)}
        self._cpu_clocks = list(ROOT.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq"))
        self._gpu_clock = min(ROOT.glob("sys/class/devfreq/*gpu*/cur_freq"), default=None)
        self._over_current = list(ROOT.glob("sys/class/hwmon/hwmon*/oc?_event_cnt"))

    @property
    def is_jetson(self) -> bool:
        return self.l4t is not None or "Jetson" in (self.name or "")

    def power_modes(self) -> list[PowerMode]:
        lines = re.findall(
            r"^< *POWER_MODEL +ID=(\d+) +NAME=([^ >]+)", read_text(self.root / "etc/nvpmodel.conf"), re.M
        )
        return [PowerMode(int(number), name) for number, name in lines]

    def power_mode(self) -> PowerMode | None:
        status = re.search(r"pmode:(\d+)", read_text(self.root / "var/lib/nvpmodel/status"))
        return next((mode for mode in self.power_modes() if status and mode.number == int(status[1])), None)

    def state(self) -> State:
        # A zone whose unit is switched off fails to read, or reads -256 °C.
        celsius = {name: value / 1e3 for name, value in _numbers(self._zones).items() if value > -100_000}
        megahertz = {}
        if kilohertz := [value for path in self._cpu_clocks if (value := read_number(path))]:
            megahertz["cpu"] = max(kilohertz) / 1e3
        if self._gpu_clock and (hertz := read_number(self._gpu_clock)):
            megahertz["gpu"] = hertz / 1e6
        throttled = {name: value > 0 for name, value in _numbers(self._throttles).items()}
        events = [value for path in self._over_current if (value := read_number(path)) is not None]
        return State(celsius, megahertz, throttled, sum(events) if events else None)


def read_text(path: Path) -> str:
    """Empty if it cannot be read. Bytes, because a sensor that answers EAGAIN breaks Python's text reader."""
    try:
        return (path.read_bytes() or b"").decode(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.removeprefix("-").isdecimal() else None


def _numbers(paths: dict[str, Path]) -> dict[str, int]:
    return {name: value for name, path in paths.items() if (value := read_number(path)) is not None}
