"""The parallel treebank: tree pairs, their subtree alignment, and the phrase pairs that aligned nodes yield."""
