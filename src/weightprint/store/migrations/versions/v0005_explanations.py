"""What `explain` found of a pair of versions."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    table = "weightprint_explanations"
    ends = (
        sa.Column(
            end,
            sa.Integer,
            sa.ForeignKey("weightprint_versions.key", name=f"{table}_{end}_fk", ondelete="CASCADE"),
        )
        for end in "ab"
    )
    op.create_table(
        table,
        *ends,
        sa.Column("explanation", sa.Text, nullable=False),
        sa.Column("checksum", sa.Text, nullable=False, server_default=""),
        sa.PrimaryKeyConstraint("a", "b", name=f"{table}_pk"),
    )
    op.create_index(f"{table}_b_ix", table, ["b"])
