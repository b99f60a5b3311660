"""Explanations, and their blobs."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
MOMENT = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "explanations",
        sa.Column("id", ID, nullable=False),
        sa.Column("result", ID, nullable=False),
        sa.Column("private_to", sa.Text(), nullable=True),
        sa.Column("budget", sa.Float(), nullable=False),
        sa.Column("seconds", sa.Float(), nullable=False),
        sa.Column("findings", sa.JSON(), nullable=False),
        sa.Column("files", sa.JSON(), nullable=False),
        sa.Column("others", sa.JSON(), nullable=False),
        sa.Column("state", sa.Text(), nullable=True),
        sa.Column("probe", sa.JSON(), nullable=True),
        sa.Column("answer", sa.JSON(), nullable=True),
        sa.Column("queue", sa.Text(), nullable=True),
        sa.Column("lease_until", MOMENT, nullable=True),
        sa.Column("claims", sa.Integer(), nullable=False),
        sa.Column("jobs", sa.Integer(), nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.Column("advanced_at", MOMENT, nullable=False),
        sa.ForeignKeyConstraint(["result"], ["results.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("explanations_result_idx", "explanations", ["result"])
    is_open = sa.text("queue IS NOT NULL")
    op.create_index("explanations_open_idx", "explanations", ["queue"], postgresql_where=is_open, sqlite_where=is_open)
    op.create_table(
        "explanation_blobs",
        sa.Column("explanation", ID, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["explanation"], ["explanations.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("explanation", "digest"),
    )
