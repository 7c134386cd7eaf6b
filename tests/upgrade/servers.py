"""Runs a chosen source tree, and moves the release's copy of face-1 out of and back into a database."""

import hashlib
import hmac
import os
import subprocess
import sys
from contextlib import contextmanager

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from sqlalchemy import NullPool, create_engine, text

from testkit.server import Server, build_environment, run_serve_command
from tests.upgrade.inputs import get_pack_path
from tests.upgrade.scenario import API_KEY, ENCRYPTION_KEY

_HEADER_BYTES, _TAG_BYTES = 13, 16


def create_environment(source_tree, **settings):
    search_path = os.pathsep.join(filter(None, (str(source_tree), os.environ.get("PYTHONPATH"))))
    return build_environment(**settings) | {"PYTHONPATH": search_path, "ORT_DISABLE_TELEMETRY": "1"}


def run_python(source_tree, *arguments, **settings):
    """Run the interpreter on the packages of `source_tree`, and return its standard output."""
    variables = create_environment(source_tree, **settings)
    result = subprocess.run([sys.executable, *arguments], env=variables, cwd=source_tree, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def write_secrets(data_directory):
    data_directory.mkdir(parents=True)
    (data_directory / "api_key").write_text(API_KEY)
    (data_directory / "encryption_key").write_text(ENCRYPTION_KEY)


@contextmanager
def start_server(source_tree, data_dir, **settings):
    """Run `rilievo serve` from `source_tree`, and yield a client that has the root key."""
    log, variables = data_dir.with_suffix(".log"), create_environment(source_tree, data_dir=data_dir, **settings)
    with run_serve_command(log, variables) as (_, url), Server(url, API_KEY).create_client() as api:
        yield api


def _update_pack_copy(transform, data_dir, database_url=None):
    url = (database_url or f"sqlite:///{data_dir}/gateway.db").replace("postgresql:", "postgresql+psycopg:")
    with create_engine(url, poolclass=NullPool).begin() as connection:
        sha256, stored = connection.execute(text("SELECT sha256, sealed_file FROM gateway_packs")).one()
        connection.execute(text("UPDATE gateway_packs SET sealed_file = :data"), {"data": transform(sha256, stored)})


def strip_pack_copy(**settings):
    """Cut the 11 MB of ciphertext from the `face-1@HASH` row, leaving its nonce and authentication tag."""
    _update_pack_copy(lambda _, stored: stored[:_HEADER_BYTES] + stored[-_TAG_BYTES:], **settings)


def restore_pack_copy(**settings):
    """Undo `strip_pack_copy`. The matching tag shows that the row again has the bytes that the release wrote."""

    def encrypt_pack(sha256, stored):
        salt = b"rilievo encryption key"
        master_key = hashlib.scrypt(ENCRYPTION_KEY.encode(), salt=salt, n=2**14, r=8, p=1, dklen=32)
        cipher = AESGCM(hmac.digest(master_key, b"encrypt packs", "sha256"))
        ciphertext = cipher.encrypt(stored[1:_HEADER_BYTES], get_pack_path("face-1").read_bytes(), sha256.encode())
        assert ciphertext[-_TAG_BYTES:] == stored[_HEADER_BYTES:]
        return stored[:_HEADER_BYTES] + ciphertext

    _update_pack_copy(encrypt_pack, **settings)
