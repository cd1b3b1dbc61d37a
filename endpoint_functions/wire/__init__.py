"""What both sides must agree on: tasks, replies, tensor files and codecs."""
