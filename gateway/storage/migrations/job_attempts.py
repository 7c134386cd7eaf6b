"""Add the attempts at job items, which show that an item crashes its worker."""

from alembic import op
from sqlalchemy import Column, ForeignKeyConstraint, Integer, Text

revision = "5"
down_revision = "4"


def upgrade() -> None:
    input_key = ["gateway_job_inputs.job_id", "gateway_job_inputs.position"]
    op.create_table(
        "gateway_job_attempts",
        Column("job_id", Text, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("process_id", Text, primary_key=True),
        ForeignKeyConstraint(["job_id", "position"], input_key, ondelete="CASCADE"),
    )
