"""Base17 rows and bgz7 files, for exchange with other tools. No lineage depends on them."""
