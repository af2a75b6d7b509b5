"""What `doctor` and `report` check and record."""
