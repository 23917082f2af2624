"""The tokens of jobs that began while the server was away."""

from alembic import op
from sqlalchemy import Column, String

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "promises",
        Column("id", String, primary_key=True),
        Column("job_id", String, nullable=False),
        Column("owner", String, nullable=False),
        Column("may", String, nullable=False),
    )
