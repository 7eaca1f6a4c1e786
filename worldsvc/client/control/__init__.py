"""Driving a robot that cannot wait for the model. All times are counted in the robot's ticks."""
