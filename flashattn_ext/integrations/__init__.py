"""Adapters to other libraries. Import the one you need, then call its `register`."""
