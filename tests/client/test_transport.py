"""Which answers the client tries again after, and when."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from lockstep import transport
from lockstep_schemas.refusals import LockstepError
from tests.receivers import receiver


@pytest.mark.parametrize(
    ("status", "retry_after", "pauses"),
    [(429, "7", [7]), (503, "7", [7]), (429, "soon", [0.25]), (429, "86400", None), (500, "7", None)],
)
def test_a_busy_server_is_tried_again_when_it_says_unless_that_is_too_far_off(monkeypatch, status, retry_after, pauses):
    slept, statuses = [], [status, 204]
    monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append))
    with (
        receiver(lambda to, _: to.reply(statuses.pop(0), Retry_After=retry_after)) as server,
        closing(transport.Transport(server.url, None)) as http,
    ):
        if pauses is None:
            with pytest.raises(LockstepError, match=str(status)):
                http.request("POST", "/", content=b"{}")
        else:
            assert http.request("POST", "/", content=b"{}").status_code == 204
    assert slept == (pauses or [])
