"""Images and video on their way in and out. Internal."""
