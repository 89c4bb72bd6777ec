"""A network namespace for each worker, behind a link that can delay or drop packets.

The link is a pair of TUN devices and a thread that copies packets, because many kernels lack
netem. All devices are inside this run's own namespace, and are removed with it.
"""

import fcntl
import os
import random
import select
import shutil
import struct
import subprocess
import sys
import threading
import time
from collections import deque

_NAMESPACE_VARIABLE = "FEEDLINE_CHAOS_NAMESPACE"
_UNSHARE_COMMAND = ["unshare", "--user", "--map-root-user", "--net"]
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def can_create_namespace():
    """Returns whether this user can create a network namespace with a TUN device."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    command = [*_UNSHARE_COMMAND, "ip", "tuntap", "add", "name", "trial", "mode", "tun"]
    return subprocess.run(command, capture_output=True).returncode == 0


def enter_namespace():
    """Re-executes this command in a new network namespace. Returns False if that is impossible."""
    if _NAMESPACE_VARIABLE in os.environ:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return True
    if can_create_namespace():
        environment = {**os.environ, _NAMESPACE_VARIABLE: "1"}
        os.execvpe("unshare", [*_UNSHARE_COMMAND, sys.executable, *sys.orig_argv[1:]], environment)
    return False


class NetworkLink:
    """A new network namespace at the address `host`, on the subnet with the given `index`."""

    def __init__(self, index):
        self.loss_rate, self.delay_seconds = 0.0, 0.0  # They apply in each direction.
        self.dropped_count = 0
        self.host, local_address = f"10.77.{index}.2", f"10.77.{index}.1"
        # It keeps the namespace alive until its stdin closes, which any exit of this process does.
        self._namespace_process = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._namespace_process.stdout.readline()
        self.command_prefix = ["nsenter", f"--target={self._namespace_process.pid}", "--net"]
        devices = [_open_tun_device(f"local{index}"), _open_tun_device(f"remote{index}")]
        for prefix, command in [
            ([], f"link set remote{index} netns {self._namespace_process.pid}"),
            ([], f"address add {local_address}/24 dev local{index}"),
            ([], f"link set local{index} mtu 9000 up"),
            (self.command_prefix, f"address add {self.host}/24 dev remote{index}"),
            (self.command_prefix, f"link set remote{index} mtu 9000 up"),
        ]:
            subprocess.run([*prefix, "ip", *command.split()], check=True)
        threading.Thread(
            target=self._relay_packets, args=[devices, random.Random(index)], daemon=True
        ).start()

    def _relay_packets(self, devices, rng):
        in_flight = deque()
        while True:
            timeout = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
            for device in select.select(devices, [], [], timeout)[0]:
                packet = os.read(device, 1 << 16)
                if rng.random() < self.loss_rate:
                    self.dropped_count += 1
                else:
                    peer = devices[1] if device == devices[0] else devices[0]
                    in_flight.append((time.monotonic() + self.delay_seconds, peer, packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                os.write(*in_flight.popleft()[1:])


def _open_tun_device(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
    return device
