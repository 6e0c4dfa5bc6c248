"""The APIs of other systems, as thin layers over opweld's own."""
