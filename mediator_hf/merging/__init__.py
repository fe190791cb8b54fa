"""From a checked pool of fine-tunes to a written repository."""
