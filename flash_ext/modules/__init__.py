"""Replacements for torch's attention modules."""
