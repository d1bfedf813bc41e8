"""What `pytest_plugin` loads once a simulated GPU is asked for."""
