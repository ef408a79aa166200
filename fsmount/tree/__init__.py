"""What each folder of a mount holds."""
