"""The commands that are not pipeline stages. These modules return data, which `cli` formats and prints."""
