"""What users declare of their models' origins."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    model = sa.ForeignKey(
        "weightprint_models.name", name="weightprint_declarations_name_fk", ondelete="CASCADE"
    )
    op.create_table(
        "weightprint_declarations",
        sa.Column("name", sa.Text, model),
        sa.Column("parents", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("name", name="weightprint_declarations_pk"),
    )
