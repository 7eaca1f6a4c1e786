"""The two decoders of Wan's latents, for every family that has them: the VAE's own, and TAEHV."""
