"""The interfaces of sources and operators, and the tables that pass between them."""
