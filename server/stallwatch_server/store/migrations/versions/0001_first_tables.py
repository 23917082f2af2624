"""Jobs, incidents, the outbox, silences and replicas."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, String, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    sortable = String().with_variant(String(collation="C"), "postgresql")
    op.create_table(
        "jobs",
        Column("id", sortable, primary_key=True),
        Column("owner", String, nullable=False),
        Column("user_name", String, nullable=False, index=True),
        Column("name", String, nullable=False, index=True),
        Column("scheduler_id", String, index=True),
        Column("replica", String, nullable=False),
        Column("active", Boolean, nullable=False, index=True),
        Column("started_us", BigInteger, nullable=False, index=True),
        Column("updated_us", BigInteger, nullable=False),
        Column("summary", Text, nullable=False),
        Column("document", Text),
    )
    op.create_table(
        "incidents",
        Column("id", sortable, primary_key=True),
        Column("owner", String, nullable=False),
        Column("user_name", String, nullable=False, index=True),
        Column("job_id", String, nullable=False, index=True),
        Column("kind", String, nullable=False),
        Column("severity", String, nullable=False),
        Column("hosts", Text, nullable=False),
        Column("opened_us", BigInteger, nullable=False, index=True),
        Column("resolved_us", BigInteger),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "outbox",
        Column("id", String, primary_key=True),
        Column("job_id", String, nullable=False, index=True),
        Column("position", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "silences",
        Column("id", String, primary_key=True),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "replicas",
        Column("id", String, primary_key=True),
        Column("beats", BigInteger, nullable=False),
    )
