"""File writes to commits. docs/saving.md says what each way of saving does."""
