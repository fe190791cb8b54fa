"""Read, write, migrate, describe and publish a merged repository."""
