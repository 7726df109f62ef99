"""A fitted model, applied to a new sample with other genes, batches and cell types."""
