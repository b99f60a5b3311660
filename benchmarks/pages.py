"""Each page's time and size, with runs of 10,000 cases × 4 backends stored: `python -m benchmarks.pages`."""

import os
import statistics
import sys
import tempfile
import time

import httpx

from benchmarks.stored import fill
from tests import services
from tests.stack import stack

MOST_SECONDS, MOST_BYTES, REPEATS = 0.3, 500_000, 7


def main() -> int:
    with (
        tempfile.TemporaryDirectory() as home,
        services.programs() as programs,
        services.postgres(programs) as postgres,
        services.redis_server(programs) as redis,
    ):
        os.environ["LOCKSTEP_HOME"] = home
        before, run = fill(url := postgres.new_database(), 2, 10_000)
        pages = {
            "runs": "/",
            "a run": f"/runs/{run}",
            "a run, its last page": f"/runs/{run}?page=100",
            "a run, by text and op": f"/runs/{run}?q=float32_1&op=op_7",
            "a run, backends disagree": f"/runs/{run}?disagree=1",
            "a run, changed since the baseline": f"/runs/{run}?changed=1",
            "a case": f"/runs/{run}/cases/25",
            "diff": f"/diff?before={before}&after={run}",
            "scoreboard": "/scoreboard",
            "fleet": "/fleet",
            "submit": "/submit",
        }
        with stack(url, redis.url) as service, httpx.Client(base_url=service.url) as client:
            client.headers["Authorization"] = f"Bearer {service.token}"
            return sum(not _measured(client, title, path) for title, path in pages.items())


def _measured(client: httpx.Client, title: str, path: str) -> bool:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        size = len(client.get(path).raise_for_status().content)
        times.append(time.perf_counter() - start)
    is_met = statistics.median(times) < MOST_SECONDS and size < MOST_BYTES
    print(f"| {title} | {statistics.median(times) * 1000:.0f} ms | {size / 1000:.0f} kB |{'' if is_met else ' MISSED'}")
    return is_met


if __name__ == "__main__":
    sys.exit(main())
