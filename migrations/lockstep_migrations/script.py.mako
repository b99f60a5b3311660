"""${message}"""

# Rules for a migration:
# - It runs on PostgreSQL and on SQLite, in one transaction, and keeps all that users have stored.
# - It imports nothing of Lockstep's, whose tables will change after it: write `Moment` as `sa.DateTime`.
# - Once released it is never edited. There are no downgrades: the way back is a backup.

import sqlalchemy as sa
from alembic import op

revision = "${up_revision}"
down_revision = ${repr(down_revision)}


def upgrade() -> None:
    ${upgrades}
