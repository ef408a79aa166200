"""The processes that save: who they are, what they have read, and how they end."""
