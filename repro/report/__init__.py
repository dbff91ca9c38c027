"""Run records in, tables and plots out."""
