"""Each page's time and size, with runs of 10,000 cases × 4 backends stored."""

from collections.abc import Iterator
from functools import partial

from benchmarks.service import Host, Row, browsing, medians
from benchmarks.stored import fill


def measure(host: Host) -> Iterator[Row]:
    before, run = fill(url := host.postgres.new_database(), 2, 10_000)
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
    with host.service(url) as service, browsing(service) as get:
        for title, path in pages.items():
            [taken], size = medians(7, partial(get, path)), len(get(path))
            yield Row(title, f"{taken * 1000:.0f} ms | {size / 1000:.0f} kB", taken < 0.3 and size < 500_000)
