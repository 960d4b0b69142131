"""A report as text, HTML, JSON data and a saved file."""
