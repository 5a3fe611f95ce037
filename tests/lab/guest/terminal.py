"""Drives a program's interactive screen on a pseudo-terminal."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time

from guest import machine

_ESCAPES = re.compile(r"\x1b(?:\[[ -?]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[()]?.)")
# What programs ask a terminal before they draw, and an xterm's answers.
_ANSWERS = {b"\x1b[6n": b"\x1b[1;1R", b"\x1b[c": b"\x1b[?1;2c"}


class Screen:
    def __init__(self, argv, cwd, env, *, as_agent):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 40, 200, 0, 0))
        os.fchown(slave, machine.AGENT.pw_uid, -1)

        def prepare():
            os.login_tty(slave)
            if as_agent:
                machine.become_agent()

        env = env | {"TERM": "xterm-256color"}
        self.process = subprocess.Popen([*map(str, argv)], cwd=cwd, env=env, preexec_fn=prepare)
        os.close(slave)
        self._output = b""

    @property
    def text(self):
        """What it has drawn, with no white space, since a screen moves the cursor in place of most."""
        return "".join(_ESCAPES.sub("", self._output.decode(errors="replace")).split())

    def type(self, text):
        os.write(self._master, text.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def read_for(self, seconds):
        deadline = time.monotonic() + seconds
        while select.select([self._master], [], [], max(deadline - time.monotonic(), 0))[0]:
            try:
                data = os.read(self._master, 1 << 16)
            except OSError:
                time.sleep(0.2)
                return
            self._output += data
            for question, answer in _ANSWERS.items():
                os.write(self._master, answer * data.count(question))
            if time.monotonic() > deadline:
                return

    def wait_for(self, wanted, seconds=240):
        """Wait for a text to be drawn, or for a function to return true."""
        is_met = wanted if callable(wanted) else lambda: "".join(wanted.split()) in self.text
        deadline = time.monotonic() + seconds
        while not is_met():
            has_ended = self.has_ended()
            self.read_for(1)
            assert is_met() or (time.monotonic() < deadline and not has_ended), self.text[-3000:]

    def has_ended(self):
        return self.process.poll() is not None

    def quit(self):
        """Press Ctrl-C until it ends."""
        self.wait_for(lambda: self.has_ended() or self._interrupt())

    def _interrupt(self):
        self.type("\x03")
        self.read_for(0.3)
        self.type("\x03")

    def close(self):
        self.process.kill()
        os.close(self._master)
