"""How a server or a worker logs."""

import logging


def configure() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for name in ("lockstep", "lockstep_api", "lockstep_workers"):
        logging.getLogger(name).setLevel(logging.INFO)
