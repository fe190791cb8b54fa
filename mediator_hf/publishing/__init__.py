"""Cards, plots, export and the Hub."""
