"""The ways in which a Wan checkpoint's files are laid out: diffusers', Wan's own, and one file on a base."""
