"""Emulates the kubelet for a pod: its files, environment, command and probes.

There is no container. Mounts become directories, and each pod gets its own loopback address, so
that it can bind the ports in its manifest.
"""

import base64
import os
import random
import re
import subprocess
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc


def pick_loopback_address():
    """Returns a random address in 127.0.0.0/8."""
    return "127." + ".".join(str(random.SystemRandom().randrange(1, 255)) for _ in range(3))


class Pod:
    """A process that runs the single container of a pod.

    Args:
        cluster: The Cluster that stores the pod's Secrets and ConfigMaps.
        spec: The pod's spec.
        directory: Where the volumes are created.
        cwd: The working directory.
        env: Overrides of the container's environment variables.
        ip: The pod's address. The default is a random loopback address.
    """

    def __init__(self, cluster, spec, directory, *, cwd, env=None, ip=None):
        (self.container,) = spec["containers"]
        self.ip, self._mounts = ip or pick_loopback_address(), {}
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            (path := directory / mount["name"]).mkdir(parents=True)
            self._mounts[mount["mountPath"]] = str(path)
            _populate_volume(cluster, volumes[mount["name"]], path)
        self.env = {
            variable["name"]: self._translate_paths(variable["value"])
            if "value" in variable
            else self._resolve_field_ref(variable)
            for variable in self.container["env"]
        } | (env or {})
        program, *arguments = self.container["command"] + self.container.get("args", [])
        arguments = [
            re.sub(
                r"\$\((\w+)\)", lambda match: self.env[match[1]], self._translate_paths(argument)
            )
            for argument in arguments
        ]
        commands = {"feedline": [sys.executable, "-m", "feedline.cli"], "python": [sys.executable]}
        self.env |= {
            name: os.environ[name] for name in ("PYTHONPATH", "JAX_PLATFORMS") if name in os.environ
        }
        self.process = subprocess.Popen(
            commands[program] + arguments, cwd=cwd, env=self.env, stdout=subprocess.PIPE, text=True
        )

    def probe(self, kind):
        """Returns whether the "startup", "readiness" or "liveness" probe `kind` succeeds."""
        action = self.container[f"{kind}Probe"]["grpc"]
        request = health_pb2.HealthCheckRequest(service=action.get("service"))
        address = f"{self.ip}:{action['port']}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=10)
            except grpc.RpcError:
                return False
        return reply.status == reply.SERVING

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def _resolve_field_ref(self, variable):
        return {"status.podIP": self.ip}[variable["valueFrom"]["fieldRef"]["fieldPath"]]

    def _translate_paths(self, text):
        mounts = "|".join(map(re.escape, self._mounts))
        return re.sub(rf"(?:^|(?<==))({mounts})(?=/|$)", lambda match: self._mounts[match[1]], text)


def _populate_volume(cluster, volume, directory):
    base = "/api/v1/namespaces/ml"
    if "secret" in volume:
        files = cluster.request(f"{base}/secrets/{volume['secret']['secretName']}")["data"]
    elif "configMap" in volume:
        files = cluster.request(f"{base}/configmaps/{volume['configMap']['name']}")["binaryData"]
    else:
        return
    # The kubelet exposes these files through symlinks too.
    (directory / "..data").mkdir()
    for name, content in files.items():
        (directory / "..data" / name).write_bytes(base64.b64decode(content))
        (directory / name).symlink_to(f"..data/{name}")
