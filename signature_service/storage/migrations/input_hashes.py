"""Migration 3: the hash of the files and options that each sample was fitted from."""

from alembic import op
from sqlalchemy import Column, LargeBinary

revision = "3"
down_revision = "2"


def upgrade() -> None:
    """Add the `input_hash` column."""
    op.add_column("signature_samples", Column("input_hash", LargeBinary))
