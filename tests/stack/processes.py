"""Child processes, ports and waiting."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

FLEETSCALE = str(Path(sys.executable).with_name("fleetscale"))
_handed_out = set()


def free_port():
    """From below the range that outgoing connections use, so that it is still free after a restart."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _handed_out:
            _handed_out.add(port)
            return port


def wait_for(condition, what="a condition", seconds=60, ignoring=()):
    """Returns the condition's first true value. The limit only ends a test that hangs; it measures nothing."""
    deadline, last_error = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except ignoring as error:
            last_error = error
        time.sleep(0.1)
    raise TimeoutError(f"gave up waiting for {what}" + (f": {last_error}" if last_error else ""))


class Process:
    def __init__(self, command, log, env=None, **options):
        self._command, self.log = [str(part) for part in command], Path(log)
        self._options = {"env": os.environ | (env or {}), **options}
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.child = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._options
            )

    @property
    def alive(self):
        return self.child.poll() is None

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for_line(self, text, times=1):
        wait_for(lambda: self.output().count(text) >= times or not self.alive, f"{text!r} in {self.log.name}")
        assert self.output().count(text) >= times, self.output()[-3000:]

    def signal(self, number):
        self.child.send_signal(number)

    def terminate(self):
        self.signal(signal.SIGTERM)
        return self.child.wait(60)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def restart(self):
        self.kill()
        self.start()
