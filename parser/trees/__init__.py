"""Constituency and dependency trees, with their readers, writers and transforms."""
