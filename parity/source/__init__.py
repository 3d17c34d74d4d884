"""Write a port, and edit the user's source."""
