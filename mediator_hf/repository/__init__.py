"""The one reader and writer of a merged repository, with its report, card and Hub client."""
