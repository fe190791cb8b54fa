"""Measure how much an error in each tensor changes an expert's output."""
