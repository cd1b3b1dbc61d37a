"""What every reader shares: its request, the files that it finds, and the fields that it gives."""
