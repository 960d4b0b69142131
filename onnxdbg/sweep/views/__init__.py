"""A sweep as text, as an HTML table and as a widget."""
