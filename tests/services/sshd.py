"""Debian's sshd as machines on loopback, each with its own keys, configuration and home folder.

Nothing of the account's or the system's SSH setup is read: `ssh` on the PATH is given the
configuration that is written here, and nss_wrapper gives each server a list of users of its own.
"""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
from contextlib import ExitStack, contextmanager, suppress

from tests.services.machine import background, environment, listens, require_isolation

# Without its .pth files, this Python has the libraries and no fedspan.
PYTHON = f"PYTHONPATH={shlex.quote(sysconfig.get_path('purelib'))} {shlex.quote(sys.executable)} -S"

SERVER = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/../key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication yes
PermitOpen 127.0.0.1:*
Banner {folder}/banner
SetEnv OMP_NUM_THREADS=1 {variables}
"""
CLIENT = """
Host *
    HostName 127.0.0.1
    User me
    IdentityFile {folder}/key
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {folder}/known_hosts
    GlobalKnownHostsFile /dev/null
    UpdateHostKeys no
"""


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Machine:
    def __init__(self, name, folder):
        self.name, self.folder, self.home = name, folder, folder / "home"
        self.port, self.log = free_port(), folder / "sshd.log"
        self.workspace = self.home / ".fedspan/workspace"
        self.place = {"ssh": name, "python": PYTHON}
        """The arguments of a `Site` there."""

    def logins(self):
        return self.log.read_text().count("Accepted publickey")


class Network:
    """The machines, and the names by which `ssh` knows them."""

    def __init__(self, folder, running):
        self.folder, self._running, self._hosts = folder, running, {}
        make_key(folder / "key")
        (folder / "bin").mkdir()
        script = folder / "bin/ssh"
        script.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F "{folder}/config" "$@"\n')
        script.chmod(0o755)

    def machine(self, name, shell="/bin/bash", **variables):
        machine = Machine(name, folder := self.folder / name)
        machine.home.mkdir(parents=True)
        public = make_key(folder / "host_key").with_suffix(".pub").read_text()
        with (self.folder / "known_hosts").open("a") as known:
            known.write(f"{name} {public}")
        (folder / "banner").write_text("Authorized use only.\n")
        (folder / "passwd").write_text(
            f"me:x:{os.getuid()}:{os.getgid()}::{machine.home}:{shell}\n"
        )
        (folder / "group").write_text(f"me:x:{os.getgid()}:\n")
        settings = " ".join(f"{key}={value}" for key, value in variables.items())
        (folder / "config").write_text(
            SERVER.format(port=machine.port, folder=folder, variables=settings)
        )
        server = background(
            [shutil.which("sshd"), "-D", "-e", "-f", folder / "config"],
            machine.log,
            lambda: listens(machine.port),
            LD_PRELOAD="libnss_wrapper.so",
            NSS_WRAPPER_PASSWD=folder / "passwd",
            NSS_WRAPPER_GROUP=folder / "group",
        )
        self._running.enter_context(server)
        self.alias(name, machine)
        return machine

    def alias(self, name, machine, **options):
        """Another name for a machine, with options of `ssh`. It returns a `Site`'s arguments."""
        self._hosts[name] = {"Port": machine.port, "HostKeyAlias": machine.name, **options}
        hosts = "".join(
            f"Host {host}\n" + "".join(f"    {key} {value}\n" for key, value in settings.items())
            for host, settings in self._hosts.items()
        )
        (self.folder / "config").write_text(hosts + CLIENT.format(folder=self.folder))
        return {**machine.place, "ssh": name}


@contextmanager
def ssh_network(folder):
    """`ssh`, in this process and its children, reaches the machines that are added to it."""
    require_isolation()
    with ExitStack() as running:
        network = Network(folder, running)
        with environment(PATH=f"{folder}/bin:{os.environ['PATH']}"):
            yield network


class Cable:
    """A relay in front of a machine, whose connections can be cut or made to fall silent."""

    def __init__(self, machine):
        self._target = ("127.0.0.1", machine.port)
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.carried = {"down": 0, "up": 0}
        self.cut_at = {}
        """By direction, the count of bytes at which it is cut, once."""
        self._sockets, self._silent = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._server.accept()[0], socket.create_connection(self._target)
                self._sockets += near, far
                for way in ((near, far, "down"), (far, near, "up")):
                    way[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source, target, direction):
        with suppress(OSError):
            while (content := source.recv(1 << 16)) and source not in self._silent:
                target.sendall(content)
                self.carried[direction] += len(content)
                if self.carried[direction] >= self.cut_at.get(direction, float("inf")):
                    del self.cut_at[direction]
                    self.cut()
            if source not in self._silent:
                target.shutdown(socket.SHUT_WR)

    def silence(self):
        self._silent.update(self._sockets)

    def cut(self):
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self.cut()
        for each in (self._server, *self._sockets):
            each.close()
