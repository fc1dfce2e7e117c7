"""How an adapter is stored: its records, their migration, its files, its card and the Hub."""
