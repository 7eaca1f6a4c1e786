"""What crosses a socket: the codec, model descriptions and errors. Internal, and free of torch."""
