"""The list of condemned blobs, and the indexes of retention and metrics."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "condemned_blobs",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("pruner", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_index("runs_baseline_idx", "runs", ["baseline"])
    op.create_index("results_worker_run_idx", "results", ["worker", "run"])
    op.create_index("results_recent_idx", "results", ["backend", "finished_at", "verdict"])
    op.create_index("delivery_attempts_finished_at_idx", "delivery_attempts", ["finished_at"])
