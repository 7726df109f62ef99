"""The stacking denoiser: partition, evidence, mixing weights, dispersion and posterior."""
