"""Bearer tokens. Only a digest is stored: a token is 256 random bits, so a slow hash would add nothing."""

import secrets

from sqlalchemy import select

from lockstep_schemas.refusals import Conflict
from lockstep_schemas.tensor import digest
from lockstep_store.clock import now
from lockstep_store.database import Store, upsert
from lockstep_store.tables import tokens


def create(store: Store, name: str) -> str:
    token = f"lockstep_{secrets.token_urlsafe(32)}"
    with store.write() as connection:
        insert = upsert(connection, tokens).values(
            name=name, digest=digest(token.encode()), scope="admin", created_at=now()
        )
        if connection.scalar(insert.on_conflict_do_nothing().returning(tokens.c.name)) is None:
            raise Conflict(f"there is already a token named {name!r}")
    return token


def holder(store: Store, token: str) -> str | None:
    """The name of `token`, if it is one."""
    with store.read() as connection:
        name: str | None = connection.scalar(select(tokens.c.name).where(tokens.c.digest == digest(token.encode())))
    return name
