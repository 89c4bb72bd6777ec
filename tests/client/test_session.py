"""The session that the Loader and the commands share."""

import psutil
import pytest

from feedline import pipeline as fp
from feedline.client import Loader, PipelineError
from feedline.client.session import Session
from harness import wait_until


def test_session_opens_the_same_version_as_a_loader(workers):
    options = {"args": {"count": 10}, "workers": workers}
    with (
        Session("numbered", whole_batches=False, timeout=60, **options) as session,
        Loader("numbered", batch_size=4, **options) as loader,
    ):
        assert session.version == session.plan.identity.version == loader.version
        assert session.embedded_worker is None


@pytest.mark.slow
def test_failed_handshake_stops_the_embedded_worker():
    children = set(psutil.Process().children(recursive=True))
    with pytest.raises(PipelineError, match="ZeroDivisionError"):
        pipeline = fp.range(9).map(lambda index: index // 0)
        Session(pipeline, whole_batches=False, timeout=60, processes=1)
    wait_until(lambda: set(psutil.Process().children(recursive=True)) <= children)


def test_object_with_pipeline_methods_is_rejected():
    class Imitation:
        next_token = fp.Pipeline.next_token

    with pytest.raises(TypeError, match="must be a name or a Pipeline"):
        Session(Imitation(), whole_batches=False, timeout=60)
