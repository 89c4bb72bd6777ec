"""Creates TLS certificates for loopback servers and their clients."""

import shutil
import subprocess

import pytest


def create_certificates(directory):
    """Writes a certificate authority, and a worker and a client certificate that it signs.

    The files are NAME.pem and NAME.key, where NAME is ca, worker or client. The certificates are
    valid for localhost. Skips the test if openssl is not installed. Returns `directory`.
    """
    if not shutil.which("openssl"):
        pytest.skip("the openssl command is not installed")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    leaf_options = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    leaf_options += " -addext subjectAltName=DNS:localhost"
    ca_options = "-addext keyUsage=critical,keyCertSign"  # Python's ssl rejects a CA without it.
    for name, options in {"ca": ca_options, "worker": leaf_options, "client": leaf_options}.items():
        command = f"{request} -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory
