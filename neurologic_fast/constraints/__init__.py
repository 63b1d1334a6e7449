"""From phrases to tables that a device can advance token by token."""
