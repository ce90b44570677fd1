import os
import secrets
from contextlib import closing

import pytest

from noria.cluster.head import LocalHead


@pytest.fixture(scope="session", autouse=True)
def token():
    """Ray reads it once, and then neither reads nor writes ~/.ray."""
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    yield
    del os.environ["RAY_AUTH_TOKEN"]


@pytest.fixture(scope="session")
def far_cache(tmp_path_factory):
    """The Hugging Face cache that the actors of `address` see."""
    return tmp_path_factory.mktemp("far-cache")


@pytest.fixture(scope="session")
def address(token, far_cache):
    """Of a head on loopback that was running before noria came."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(far_cache))
        head = LocalHead(gpus=0)
    with closing(head):
        yield head.address()
