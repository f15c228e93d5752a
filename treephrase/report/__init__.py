"""Presentation of results: text summaries, tables, SVG drawings of tree pairs, and the HTML report."""
