"""Pure decisions on how old pods and groups are replaced by new ones."""
