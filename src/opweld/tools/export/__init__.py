"""An archive as a C header and an object file. docs/c-library.md describes them."""
