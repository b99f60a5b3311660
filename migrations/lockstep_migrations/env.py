"""Alembic's entry point. It runs inside the transaction of whoever called it."""

from alembic import context

from lockstep_store import callback_tables, explanation_tables, upkeep_tables  # noqa: F401 (they add to the metadata)
from lockstep_store.tables import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata, render_as_batch=True)
context.run_migrations()
