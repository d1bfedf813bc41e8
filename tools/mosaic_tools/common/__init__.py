"""What the commands and the pytest plugin share."""
