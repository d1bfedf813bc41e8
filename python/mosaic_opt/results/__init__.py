"""What the API returns and raises."""
