"""The web application. It owns sockets and never runs a model. Internal."""
