"""Pictures for a person: windows and videos."""
