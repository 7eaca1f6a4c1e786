"""`--decode-on`: decoding a stream's chunk while the next one is denoised."""
