"""From the loop IR to code for a device."""
