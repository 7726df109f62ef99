"""Model files: format 2, and the migration of format 1."""
