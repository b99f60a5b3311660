"""Modules and tensors, stored once each, by digest."""

from collections.abc import Collection, Mapping

from sqlalchemy import Connection, select

from lockstep_store.database import upsert
from lockstep_store.tables import blobs

_KEYS_A_QUERY = 1000


def put(connection: Connection, by_digest: Mapping[str, bytes]) -> None:
    if by_digest:
        # In one order everywhere, or two transactions that share blobs can each wait for the other's.
        rows = [{"digest": key, "data": by_digest[key]} for key in sorted(by_digest)]
        connection.execute(upsert(connection, blobs).on_conflict_do_nothing(), rows)


def get(connection: Connection, digests: Collection[str]) -> dict[str, bytes]:
    keys = list(digests)
    return {
        row.digest: row.data
        for start in range(0, len(keys), _KEYS_A_QUERY)
        for row in connection.execute(select(blobs).where(blobs.c.digest.in_(keys[start : start + _KEYS_A_QUERY])))
    }
