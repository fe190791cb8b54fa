"""What one run of a merge works with: options, batches, processes and fidelity."""
