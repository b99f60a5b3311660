"""Alembic's entry point. It runs inside the transaction of whoever called it."""

from alembic import context

import lockstep_store.callback_tables  # noqa: F401 (it adds them to the metadata)
from lockstep_store.tables import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata, render_as_batch=True)
context.run_migrations()
