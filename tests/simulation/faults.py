"""What goes wrong, and when. Every storage operation passes through `before`."""

from functools import partial

from tests.simulation.scheduler import Killed

_LATENCY_SECONDS = 0.004
_MAX_FREEZE_SECONDS = 6.0
# Races and lost writes hide around the few operations that publish or remove something.
_DECISIVE_WEIGHT = 12
RATES = {
    "crash": 0.0008,
    "power cut": 0.0002,
    "power cut before a sync": 0.012,
    "freeze": 0.002,
    "stall": 0.006,
    "everything paused": 0.0001,
    "out of space": 0.0002,
    "clock set wrong": 0.0005,
    "failed file sync": 0.004,
    "journal aborted": 0.0005,
    "transient error": 0.003,
    "lost reply": 0.008,
    "late put": 0.006,
    "exists against own write": 0.008,
}
_BEFORE_ANY_OPERATION = (
    "crash",
    "power cut",
    "freeze",
    "stall",
    "everything paused",
    "out of space",
    "clock set wrong",
)
_WRONG_BY_DAYS = (2, 365, 3650, -2, -365, -3650)


class Faults:
    """Each seed switches off some kinds of fault, so that the others get far enough to matter."""

    def __init__(self, scheduler, cut_power):
        self._scheduler, self._random, self._cut_power = scheduler, scheduler.random, cut_power
        self._rates = {name: rate * self._random.choice((0, 0.5, 1, 2)) for name, rate in RATES.items()}
        if cut_power is None:
            self._rates["power cut"] = 0
        # S3 refuses a request that is signed by a clock more than 15 minutes off.
        if cut_power is None or self._random.random() < 0.4:
            self._rates["clock set wrong"] = 0
        self._weights = [self._rates[name] for name in _BEFORE_ANY_OPERATION]
        self._total_rate = sum(self._weights)
        # The other operations take no time, so processes either run in bursts or alternate at every step.
        self._slow_share = self._random.choice((0.1, 0.1, 0.3, 1))
        self._full_until = 0.0
        self.is_on = self.is_read_only = False

    @property
    def is_full(self):
        return self.is_on and self._scheduler.now < self._full_until

    def is_possible(self, name):
        return self._rates[name] > 0

    def before(self, process, operation, path, *, is_decisive=False):
        """Let others run, and perhaps strike. True if the operation is to fail with no effect."""
        process.require_life()
        if self._random.random() < self._slow_share:
            process.sleep(self._random.expovariate(self._slow_share / _LATENCY_SECONDS))
        if self.is_on and self._random.random() < self._total_rate * (_DECISIVE_WEIGHT if is_decisive else 1):
            self._strike(process, self._random.choices(_BEFORE_ANY_OPERATION, self._weights)[0])
        if self.is_on and is_decisive and process.hesitates and self._random.random() < 0.2:
            process.sleep(self._random.uniform(0, 2))
        self._scheduler.record(process.name, operation, path)
        return self.happens("transient error")

    def before_name_is_synced(self, process):
        """A name has appeared, and others may act on it while it is not yet durable."""
        if self.happens("power cut before a sync"):
            process.sleep(self._random.choice((0, 0.3)))
            self._strike(process, "power cut")

    def abort_journal(self):
        """As ext4 does after an error: nothing more becomes durable, until someone restarts the machine."""

        def restart():
            self.is_read_only = False
            self._cut_power()

        self.is_read_only = True
        self._scheduler.call_later(self._random.uniform(0.05, 1), restart)

    def happens(self, name, *, is_decisive=False):
        weight = _DECISIVE_WEIGHT if is_decisive else 1
        if strikes := self.is_on and self._random.random() < weight * self._rates[name]:
            self._scheduler.note(name)
        return strikes

    def _strike(self, process, name):
        self._scheduler.note(name, process.name)
        match name:
            case "crash":
                process.is_dead = True
                raise Killed
            case "power cut":
                self._cut_power()
                raise Killed
            case "freeze":
                process.sleep(self._random.uniform(1, _MAX_FREEZE_SECONDS))
            case "stall":
                process.sleep(self._random.uniform(0.05, 0.6))
            case "everything paused":
                self._scheduler.now += self._random.choice((40, 1200))
            case "clock set wrong":
                set_error = partial(setattr, self._scheduler, "clock_error_seconds")
                set_error(86_400 * self._random.choice(_WRONG_BY_DAYS))
                self._scheduler.call_later(self._random.uniform(0.1, 3), partial(set_error, 0))
            case "out of space":
                self._full_until = self._scheduler.now + self._random.uniform(0.05, 1)
