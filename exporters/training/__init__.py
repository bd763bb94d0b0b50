"""The training loop, its dataset, augmentation and surrogates."""
