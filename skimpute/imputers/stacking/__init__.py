"""The stacking denoiser: tissues, score tests, mixing weights, calibration and posterior."""
