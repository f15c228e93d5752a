"""Reading parallel corpora from plain text, tables, JSON Lines, TMX and WMT test sets, and downloading them."""
